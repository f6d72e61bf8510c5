"""Ends a forked rank through the interpreter's own finalisation.

Taking torch's modules apart costs a rank over a second, so what it has inherited is left out. What
those modules keep alive of the rank's own is closed in their place.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from mlenv.launch import system

# From the outside in, so that each layer can write its end to the next; gzip's lies in between.
_LAYERS: dict[type, int] = {
    io.TextIOWrapper: 1,
    io.BufferedWriter: 3,
    io.BufferedRandom: 3,
    io.FileIO: 4,
}
_STDLIB = os.path.dirname(os.__file__)

_inherited: dict[str, types.ModuleType] = {}


def disown_inherited_objects(*, exit_handlers_too: bool) -> None:
    """Keep the ranks that this process forks from cleaning up what is not theirs."""
    # Torch's finalizers unregister its operators, which would take a rank longer than its start.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    if exit_handlers_too:
        atexit._clear()
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    _inherited.update(sys.modules)
    gc.freeze()  # which also keeps a rank's collector off the shared pages


def exit_rank(status: int, *, join_threads: bool, copies_user: bool) -> NoReturn:
    """`copies_user`: the rank is a fork of the user's program, whose objects must stay whole."""
    try:
        if join_threads:
            with contextlib.suppress(RuntimeError):  # forked from an executor's own thread
                threading._shutdown()  # type: ignore[attr-defined]
        threading._shutdown = bool  # type: ignore[attr-defined]  # the interpreter calls it again
        atexit._run_exitfuncs()
        _flush(streams := [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
        # Gloo's threads need the GIL to free the last collective's tensors. A destructor that
        # joined one now would wait for ever, and finalisation would abort it.
        system.wait_for_native_threads()
        if copies_user:
            _close(_unclosed())
        if _inherited:
            # Of the modules that outlive the last collection, the newest is emptied first.
            newest = sys.modules[f"{__name__}.newest"] = types.ModuleType("newest")
            vars(newest)["step"] = _prepare(status, streams, may_take_apart=not copies_user)
        ctypes.pythonapi.Py_Exit(status)
    finally:
        os._exit(status)


def _prepare(status: int, streams: list[Any], *, may_take_apart: bool) -> _OnRelease:
    """Arrange what finalisation covers. Return the step for what its collection leaves over."""
    unclosed = _unclosed()
    # Finalisation may stop a daemon thread inside a file or a generator, which we could not close.
    unsafe = (io.IOBase, types.GeneratorType) if threading.active_count() > 1 else ()
    ids = {id(item) for item in unclosed if not issubclass(type(item), unsafe)}
    if may_take_apart and len(ids) < len(unclosed):
        _inherited.clear()
        gc.unfreeze()
        return _OnRelease(_close_survivors, ids, set())
    # `sys.ps2` goes once no other thread runs, just before the modules do. Hiding them any sooner
    # would let an import load torch a second time.
    sys.ps2 = _OnRelease(_hide_inherited)
    # `sys` is emptied after them. What would follow is libtorch's slow destructors.
    vars(sys)["_mlenv_exit"] = _OnRelease(_leave, status, streams, ctypes.CDLL(None).fflush)
    return _OnRelease(_close_survivors, ids, _users_namespaces())


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with contextlib.suppress(Exception):
            stream.flush()


def _unclosed() -> list[object]:
    """Return the rank's own objects that have a destructor; the collector lists no frozen one."""
    objects = gc.get_objects()
    kinds = {id(type(item)): type(item) for item in objects}  # a metaclass may forbid more
    found = {key for key, kind in kinds.items() if any("__del__" in vars(k) for k in kind.__mro__)}
    return [item for item in objects if id(type(item)) in found and not _is_finished(item)]


def _is_finished(item: Any) -> bool:
    if type(item) is types.GeneratorType:
        return item.gi_frame is None
    if type(item) in (*_LAYERS, io.BufferedReader):
        with contextlib.suppress(Exception):
            return item.closed or item.fileno() <= 2 or not item.writable()
    return type(item) in (io.BytesIO, io.StringIO)


def _users_namespaces() -> set[int]:
    """Return the ids of the globals of the script, and of its modules that are no libraries."""
    return {
        id(item)
        for item in gc.get_objects()
        if type(item) is dict and "__spec__" in item and type(file := item.get("__file__")) is str
        if item.get("__name__") == "__main__"
        or not (file.startswith(_STDLIB) or "-packages" in file)
    }


def _close(objects: list[object]) -> None:
    def layer(item: object) -> int:
        return _LAYERS.get(type(item), 2 if issubclass(type(item), io.IOBase) else 0)

    for item in sorted(objects, key=layer):
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))


class _OnRelease:
    """Runs a step at the moment when finalisation lets go of this object."""

    def __init__(self, step: Callable[..., object], *args: object) -> None:
        self._step, self._args = step, args

    def __del__(self) -> None:
        self._step(*self._args)


def _hide_inherited() -> None:
    for name, module in _inherited.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]


def _close_survivors(ids: set[int], namespaces: set[int]) -> None:
    """A log handler or a hook is enough to keep all of a script's globals alive."""
    _close([item for item in gc.get_objects() if id(item) in ids])
    # An extension's object, such as a video writer, closes only when it is let go.
    for item in [item for item in gc.get_objects() if id(item) in namespaces]:
        if type(item) is dict and "__spec__" in item:
            item.clear()
    gc.collect()


def _leave(status: int, streams: list[Any], fflush: Callable[[None], int]) -> NoReturn:
    _flush(streams)
    fflush(None)
    os._exit(status)
