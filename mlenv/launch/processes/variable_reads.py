"""Finds out which variables a `--preload` module reads on import.

The problem: a module that keeps `RANK` on import would give every forked rank the same one.

What does not work: the user's modules can be on no list, and Python has no audit event for reading
a variable.

The solution: wrap the method through which `os.environ` is read, in the zygote, during the import.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mlenv.core import process
from mlenv.core.fields import RANK
from mlenv.registry.read_on_import import ASK_WITHOUT_CUDA


@contextlib.contextmanager
def noting_reads(variables: set[str]) -> Iterator[None]:
    """Add each variable that is asked for during the block to `variables`."""
    kind: Any = type(os.environ)
    read = kind.__getitem__

    def note_and_read(environ: object, name: str) -> Any:
        caller = sys._getframe(1)
        if _is_mlenvs_getter(caller):
            variables.add(RANK.variable)  # it takes a copy of all that are set, which RANK is not
        elif environ is os.environ and not _is_listing(caller) and name != ASK_WITHOUT_CUDA:
            variables.add(name)
        return read(environ, name)

    kind.__getitem__ = note_and_read
    try:
        yield
    finally:
        kind.__getitem__ = read


def _is_mlenvs_getter(caller: FrameType) -> bool:
    if caller.f_code.co_name == "get" and caller.f_back:
        caller = caller.f_back
    return caller.f_globals.get("__name__") == process.__name__


def _is_listing(caller: FrameType) -> bool:
    """Tell whether the caller goes through all variables, as tqdm does to look for its own."""
    return caller.f_code.co_name == "__iter__"
