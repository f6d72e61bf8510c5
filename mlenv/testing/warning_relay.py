"""Brings the ranks' warnings to the test's process.

A category travels by its name. To pickle it would import its module, which may be torch.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from json import dumps, loads  # by name, since a test may patch the module
from pathlib import Path
from typing import Any, NamedTuple


class _Relayed(NamedTuple):
    warning: Warning
    path: str
    line: int
    module: str | None


@dataclass(frozen=True)
class WarningRelay:
    """A file with a line of JSON for each warning, written at once, since a rank may be killed."""

    file: Path

    # In a rank

    def note(self, warning: warnings.WarningMessage) -> None:
        names = [(base.__module__, base.__name__) for base in warning.category.__mro__]
        place = (warning.filename, warning.lineno, _running_module(warning.filename))
        with self.file.open("ab", buffering=0) as file:
            file.write(dumps([str(warning.message), names, *place]).encode() + b"\n")

    @contextlib.contextmanager
    def noting(self, *, has_filters: bool) -> Iterator[None]:
        """Note the block's warnings. A rank that lacks the test's filters notes all of them."""

        def note(*details: Any) -> None:
            self.note(warnings.WarningMessage(*details))

        with warnings.catch_warnings(), _lost_exceptions():
            if not has_filters:
                warnings.simplefilter("default")
            warnings.showwarning = note  # type: ignore[assignment]
            yield

    # In the test's process

    def show(self) -> None:
        """Show warnings that have passed the test's filters in the ranks."""
        for warning, path, line, _ in self._read():
            warnings.showwarning(warning, type(warning), path, line)

    def issue(self) -> None:
        """Put the warnings through the test's filters now."""
        for warning, path, line, module in self._read():
            warnings.warn_explicit(warning, type(warning), path, line, module or path)

    def _read(self) -> Iterator[_Relayed]:
        """Yield each warning once, however many ranks have noted it."""
        whole_lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        for message, names, *place in map(loads, dict.fromkeys(whole_lines)):
            category = _nearest_category(names)
            warning = category.__new__(category, message)  # its `__init__` may want anything
            yield _Relayed(warning, *place)


def _running_module(path: str) -> str | None:
    """Return the name of the module that a warning points to, by which a filter may match it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == path:
            return frame.f_globals.get("__name__")
    return None


def _nearest_category(names: list[tuple[str, str]]) -> type[Warning]:
    """Return the first of these classes that this process has and can make from a text alone."""
    for module, name in names:
        found: type[Warning] | None = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and found.__str__ is Warning.__str__:
            return found
    return Warning


@contextlib.contextmanager
def _lost_exceptions() -> Iterator[None]:
    """Warn of each exception that has ended a thread or left a destructor, as pytest would.

    A fork has pytest's own hooks for that, but pytest never asks them there.
    """
    pytest = sys.modules.get("pytest")
    if pytest is None:
        yield
        return
    lost: list[Warning] = []

    def hook_for(category: type[Warning]) -> Any:
        def hook(failure: Any) -> None:
            parts = failure.exc_type, failure.exc_value, failure.exc_traceback
            lost.append(category("".join(traceback.format_exception(*parts))))

        return hook

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            threading, "excepthook", hook_for(pytest.PytestUnhandledThreadExceptionWarning)
        )
        patch.setattr(sys, "unraisablehook", hook_for(pytest.PytestUnraisableExceptionWarning))
        try:
            yield
        except BaseException:
            for warning in lost:  # which may be why the test has failed
                print(warning, file=sys.stderr)
            raise
    for warning in lost:
        warnings.warn(warning, stacklevel=1)
