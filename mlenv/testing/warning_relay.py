"""Gives the ranks the test's warning filters, and shows their warnings in the test's process.

A category travels by its name. To pickle it would import its module into every rank, and libraries
add filters for their own warnings whether or not a test uses them.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlenv.testing import private_names

ClassName = tuple[str, str]  # the module's, and its own


def _name_of(category: type) -> ClassName:
    return category.__module__, category.__name__


class _MatchedByName(type):
    """The type of a stand-in for a category. Whatever derives from its namesake matches it."""

    def __subclasscheck__(cls, category: type) -> bool:
        return _name_of(cls) in map(_name_of, category.__mro__)


class WarningFilter(NamedTuple):
    action: Any
    message: str
    category: ClassName
    module: str
    line: int

    def install(self) -> None:
        module, name = self.category
        stand_in: Any = _MatchedByName(name, (Warning,), {"__module__": module})
        warnings.filterwarnings(self.action, self.message, stand_in, self.module, self.line)


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    """Python's own default filters have a plain text, which must match whole."""
    if isinstance(matcher, str):
        return re.escape(matcher) + r"\Z"
    return matcher.pattern if matcher else ""


def _present_filters() -> list[WarningFilter]:
    filters = []
    for action, message, matched, module, line in private_names.warning_filters():
        categories = matched if isinstance(matched, tuple) else (matched,)
        filters += [
            WarningFilter(action, _pattern(message), _name_of(category), _pattern(module), line)
            for category in categories
        ]
    return filters


@dataclass(frozen=True)
class WarningRelay:
    """Is made in the test's process, is `running()` on each rank, and can then `show()`."""

    file: Path  # has a line of JSON for each warning, at once, since a rank may be killed
    filters: list[WarningFilter]
    is_under_pytest: bool

    @classmethod
    def of_this_process(cls, file: Path) -> WarningRelay:
        file.touch()
        return cls(file, _present_filters(), "pytest" in sys.modules)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run a rank's part of the test under the filters."""
        with self.file.open("ab", buffering=0) as file, warnings.catch_warnings():

            def note(message: object, category: type, path: str, line: int, *_: object) -> None:
                names = [_name_of(base) for base in category.__mro__]
                file.write(json.dumps([str(message), names, path, line]).encode() + b"\n")

            warnings.showwarning = note  # type: ignore[assignment]
            for each in reversed(self.filters):
                each.install()
            with _lost_exceptions() if self.is_under_pytest else contextlib.nullcontext():
                yield

    def show(self) -> None:
        """Show what has passed the ranks' filters, once however many ranks have warned of it."""
        whole_lines = self.file.read_text().split("\n")[:-1]
        for message, names, path, line in map(json.loads, dict.fromkeys(whole_lines)):
            category = _nearest_category(names)
            warning = category.__new__(category, message)  # its `__init__` may want anything
            warnings.showwarning(warning, category, path, line)


def _nearest_category(names: list[ClassName]) -> type[Warning]:
    """Return the first of these classes that this process has and can make from a text alone."""
    for module, name in names:
        found: type[Warning] | None = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and found.__str__ is Warning.__str__:
            return found
    return Warning


@contextlib.contextmanager
def _lost_exceptions() -> Iterator[None]:
    """Warn, as pytest does, of each exception that has ended a thread or left a destructor."""
    import pytest

    lost: list[Warning] = []

    def text_of(failure: Any) -> str:
        parts = failure.exc_type, failure.exc_value, failure.exc_traceback
        return "".join(traceback.format_exception(*parts))

    def in_thread(failure: Any) -> None:
        message = f"Exception in thread {getattr(failure.thread, 'name', '')}\n\n{text_of(failure)}"
        lost.append(pytest.PytestUnhandledThreadExceptionWarning(message))

    def in_destructor(failure: Any) -> None:
        message = f"{failure.err_msg or 'Exception ignored in'}: {failure.object!r}"
        lost.append(pytest.PytestUnraisableExceptionWarning(f"{message}\n\n{text_of(failure)}"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "excepthook", in_thread)
        patch.setattr(sys, "unraisablehook", in_destructor)
        try:
            yield
        except BaseException:
            for warning in lost:  # which may be why the test has failed
                print(warning, file=sys.stderr)
            raise
    for warning in lost:
        warnings.warn(warning, stacklevel=1)
