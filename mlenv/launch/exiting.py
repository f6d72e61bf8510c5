"""How a forked rank ends: a script through Python's own exit, a function by a short one."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import sys
import types
from collections.abc import Collection
from typing import NoReturn

from mlenv.launch import internals, system

# From the outside in, so that each layer can write its end to the next; gzip's lies in between.
_LAYERS: dict[type, int] = {
    io.TextIOWrapper: 1,
    io.BufferedWriter: 3,
    io.BufferedRandom: 3,
    io.FileIO: 4,
}


def keep_modules_with_their_globals(inherited_modules: Collection[str]) -> None:
    """Have Python's exit close what the rank's globals hold, whatever holds them in turn.

    The collector leaves inherited objects alone, so a hook or a cache among them keeps globals
    alive. Python empties such globals all the same, but only if their module is still there.
    """
    # Globals without functions are freed in order. In a circle, a file may close before its gzip.
    held = {id(item.__globals__) for item in gc.get_objects() if type(item) is types.FunctionType}
    for name in sys.modules.keys() - inherited_modules | {"__main__"}:
        module = sys.modules.get(name)
        if type(module) is types.ModuleType and id(vars(module)) in held:
            vars(module)["__own_module__"] = module


def exit_quickly(status: int, inherited_modules: Collection[str]) -> NoReturn:
    """Finish what the rank itself has begun, in less time than Python's exit takes for torch."""
    try:
        if not status:
            internals.join_threads()
        internals.run_exit_handlers()
        _flush()
        for item in sorted(_unclosed(), key=_layer):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
        # An extension's object, such as a video writer, closes only when it is let go.
        for name in sys.modules.keys() - inherited_modules:
            del sys.modules[name]
        gc.collect()
        _flush()
        if system.IS_POSIX:
            ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()


def _unclosed() -> list[object]:
    objects = gc.get_objects()
    kinds = {id(type(item)): type(item) for item in objects}  # a metaclass may forbid more
    found = {key for key, kind in kinds.items() if any("__del__" in vars(k) for k in kind.__mro__)}
    return [item for item in objects if id(type(item)) in found and not _is_best_left(item)]


def _is_best_left(item: object) -> bool:
    """A daemon thread may be blocked in a file that is read, or still run a coroutine."""
    if isinstance(item, io.IOBase) and type(item) in (*_LAYERS, io.BufferedReader):
        with contextlib.suppress(Exception):
            return item.closed or item.fileno() <= 2 or not item.writable()
    return type(item).__name__ == "coroutine" or "asyncio" in str(type(item).__module__)


def _layer(item: object) -> int:
    return _LAYERS.get(type(item), 2 if issubclass(type(item), io.IOBase) else 0)
