"""Keeps a fault in one part of a shared thread from ending the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from mlenv.core.threads import say_failure

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Part:
    """Runs one part's calls, until the first that raises.

    Then it says that the job goes on with this `loss`, and calls `release` for those who wait.
    """

    def __init__(self, name: str, loss: str, release: Callable[[], object] | None = None) -> None:
        self._name = name
        self._loss = loss
        self._release = release
        self.is_on = True

    def run(
        self,
        work: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result | None:
        """Return the result, or None once the part is off."""
        if not self.is_on:
            return None
        try:
            return work(*arguments, **options)
        except Exception as error:
            self.is_on = False
            say_failure(self._name, error, self._loss)
            if self._release:
                self._release()
            return None
