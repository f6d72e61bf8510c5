"""A quick test of whether `os.environ` has changed.

A getter must never be stale, and any line of a program may write to `os.environ`. Nothing announces
such a write, so each call has to look. Reading the hundred variables that launchers set is too slow
for that, and so is comparing `os.environ` with a copy, which decodes every name and value.

Behind `os.environ` is a private dict of bytes, `_data`. A copy of it shares its very objects, so
the two compare by identity, in about the time that it takes to read one variable.
"""

from __future__ import annotations

import os
from collections.abc import Mapping


class EnvironCopy:
    """`os.environ` as it was at one moment."""

    def __init__(self) -> None:
        self._environ = os.environ
        self._live = _contents(os.environ)
        self._copy = dict(self._live)

    def is_current(self) -> bool:
        return os.environ is self._environ and self._live == self._copy


def _contents(environ: Mapping[str, str]) -> Mapping[str, object]:
    if not isinstance(environ, os._Environ):
        return environ  # a user's test has put a dict in its place
    data: Mapping[str, object] = environ._data  # type: ignore[attr-defined]
    return data
