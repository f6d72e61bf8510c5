"""Destroying the process groups, also when the other ranks may never answer again."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import weakref
from typing import Any

from mlenv.registry.state import state

_TIME_TO_FREE_TENSORS = 0.1
_TIME_TO_CLOSE = 0.3
_TIME_TO_ABORT = 5.0
_abandoned: weakref.WeakSet[Any] = weakref.WeakSet()


def destroy_group(*, failed: bool) -> None:
    import torch
    import torch.distributed as dist

    from mlenv.runtime.torch_private import all_groups

    if torch.__version__ < "2.7":
        # There gloo's destructor keeps the GIL, and deadlocks with a thread of its own that
        # still needs it to free the last collective's tensors.
        time.sleep(_TIME_TO_FREE_TENSORS)
    if not failed:
        groups = [weakref.ref(group) for group in all_groups()]
        dist.destroy_process_group()
        # A DDP model that goes next would run that destructor with the GIL on any torch. Python's
        # own reference releases the GIL, so it must be the last.
        state.keep_groups([group() for group in groups])
        return

    forgotten = threading.Event()

    def abandon() -> None:
        groups = all_groups()
        _abandoned.update(groups)
        for group in groups:
            with contextlib.suppress(AttributeError, RuntimeError):
                group.abort()  # ends NCCL's pending work; older torch and some backends lack it
        try:
            dist.destroy_process_group()
        finally:
            forgotten.set()
        # Gloo's destructor runs here, and waits for every collective that is still pending.

    thread = threading.Thread(target=abandon, name="mlenv-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # from Python 3.12, no thread starts at exit
        _abandoned.update(all_groups())
        return
    forgotten.wait(_TIME_TO_ABORT)
    thread.join(_TIME_TO_CLOSE)


@atexit.register
def _skip_destructors() -> None:
    """A model may still hold an abandoned group, whose destructor would then hold up the exit."""
    state.keep_groups([])
    for group in _abandoned:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
