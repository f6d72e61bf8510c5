"""How a rank of `spawn()` ends.

The problem: Python's exit takes longer over torch than all the rest of a short call. And a rank
that was forked from the user's program must not run that program's destructors.

What does not work: `os._exit()` alone loses what the function has written to files that it left
open, and skips its exit handlers.

The solution: do those steps of the exit by hand, for what the rank itself has made. The rest was
frozen before the fork, so the collector does not list it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import sys
from collections.abc import Collection
from typing import NoReturn

from mlenv.core.printing import flush
from mlenv.launch.processes import python_private, system

# A file is closed from the outside in, so that each layer can write its end to the next.
_NO_FILE = 0  # such as a `ZipFile`, which holds one
_OTHER_FILE = 2  # such as gzip's
_LAYERS: dict[type, int] = {
    io.TextIOWrapper: 1,
    io.BufferedWriter: 3,
    io.BufferedRandom: 3,
    io.FileIO: 4,
}


def exit_quickly(status: int, inherited_modules: Collection[str]) -> NoReturn:
    """Finish what the rank has begun, and exit. After a failure, threads are not waited for."""
    try:
        if status == 0:
            python_private.join_threads()
        python_private.run_exit_handlers()
        _flush_streams()
        for item in sorted(_unclosed(), key=_layer):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
        # An extension's object, such as a video writer, closes only when it is let go.
        for name in sys.modules.keys() - inherited_modules:
            del sys.modules[name]
        gc.collect()
        _flush_streams()
        if system.IS_POSIX:
            ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(status)


def _flush_streams() -> None:
    flush(sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def _unclosed() -> list[object]:
    """Return the rank's own objects that have a destructor."""
    objects = gc.get_objects()
    kinds = {id(type(item)): type(item) for item in objects}  # a metaclass may forbid hashing
    with_destructor = {key for key, kind in kinds.items() if _has_destructor(kind)}
    found = [item for item in objects if id(type(item)) in with_destructor]
    return [item for item in found if not _is_best_left(item)]


def _has_destructor(kind: type) -> bool:
    return any("__del__" in vars(base) for base in kind.__mro__)


def _is_best_left(item: object) -> bool:
    """Tell whether a daemon thread may still use `item`: a file that is read, or a coroutine."""
    if isinstance(item, io.IOBase) and type(item) in (*_LAYERS, io.BufferedReader):
        with contextlib.suppress(Exception):
            return item.closed or item.fileno() <= 2 or not item.writable()
    return type(item).__name__ == "coroutine" or "asyncio" in str(type(item).__module__)


def _layer(item: object) -> int:
    if not issubclass(type(item), io.IOBase):  # `isinstance()` would run a proxy's code
        return _NO_FILE
    return _LAYERS.get(type(item), _OTHER_FILE)
