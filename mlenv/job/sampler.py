"""Where the thread that called `init()` stands, and whether it waits there for communication.

No frame may be kept, since it holds the program's tensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
import sysconfig
import threading
import time
from collections import deque
from types import FrameType

from mlenv.core.process import task_state
from mlenv.job.calls import Call, kind_of_call
from mlenv.job.frames import Stack, innermost_frames, of_frame, python_threads
from mlenv.job.messages import TICK

# Free-threaded 3.13 has no lock around a frame, and crashes if one ends while it is being read.
# So there no sample reads frames, and a status reads only those of a thread that stands still.
_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_MAY_READ_RUNNING_FRAMES = not (_IS_FREE_THREADED and sys.version_info < (3, 14))
_STILL_ENOUGH_TO_READ = 1.0


# Not empty while the main thread has yet to take up a pending call of `_has_run_bytecode`.
_probe: set[bool] = set()


def _has_run_bytecode() -> bool:
    """Tell whether the main thread has, since the last call.

    The interpreter runs a pending call between two instructions. This one is a C function that
    empties the set, so neither a signal handler nor a tracer nor `torch.compile` sees it.
    """
    if _probe:
        return False
    _probe.add(True)
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PySet_Clear, ctypes.py_object(_probe)):
        _probe.clear()
    return True


class Progress:
    """Made in the thread to be watched, and sampled from another."""

    def __init__(self, *, on_gpu: bool) -> None:
        self.still_since = 0.0
        self._sampled_at = 0.0
        self._call: Call | None = None
        self.thread, self._task = threading.get_ident(), f"self/task/{threading.get_native_id()}"
        self._is_main = threading.current_thread() is threading.main_thread()
        self._on_gpu = on_gpu
        self._place: tuple[int, int] | None = None
        self._waits: deque[bool] = deque(maxlen=int(60 / TICK))
        self._cpu_clock, self._cpu_time = None, 0
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self.thread)

    @property
    def share(self) -> float:
        """Return the share of about the last minute that it has waited, or NaN if unknown."""
        if not _MAY_READ_RUNNING_FRAMES:
            return math.nan
        return sum(self._waits) / max(1, len(self._waits))

    def stack(self) -> Stack:
        return of_frame(self._frame()) if self._may_read_frames() else []

    def current_call(self) -> Call | None:
        """Return the kind of call that it may be waiting in, or None if it is not waiting."""
        if _MAY_READ_RUNNING_FRAMES:
            return self._call
        return self._look()[0] if self._may_read_frames() else None

    def sample(self, now: float, *, is_in_long_wait: bool) -> None:
        self._sampled_at = now
        if not _MAY_READ_RUNNING_FRAMES:
            if self._has_run():
                self.still_since = now
            return
        call, place = self._look()
        if call is None or place != self._place or self._has_run():
            self.still_since = now
        self._call, self._place = call, place
        self._waits.append(is_in_long_wait or call not in (None, "future", "other"))

    def _may_read_frames(self) -> bool:
        if _MAY_READ_RUNNING_FRAMES:
            return True
        if self._has_run():  # since the last sample
            self.still_since = self._sampled_at
        return self._sampled_at - self.still_since >= _STILL_ENOUGH_TO_READ

    def _frame(self) -> FrameType | None:
        frames = innermost_frames()
        frame = frames.get(self.thread)
        if self._on_gpu and frame and kind_of_call(frame) == "backward":
            # There a thread of autograd's does the work, and has frames while it runs Python.
            frame = next((frames[thread] for thread in frames.keys() - python_threads()), frame)
        frames.clear()  # it holds this very frame, which holds it
        return frame

    def _look(self) -> tuple[Call | None, tuple[int, int] | None]:
        if (frame := self._frame()) is None:
            return None, None
        call, place = kind_of_call(frame), (id(frame.f_code), frame.f_lasti)
        del frame
        if call in ("communication", "wait", "future"):
            return call, place
        if self._on_gpu:
            # Any instruction may wait for the GPU: `if loss.isnan()`, `x[mask]`, a full queue.
            return call, place
        # On the CPU this thread does the backward pass itself, and sleeps only for the others.
        return (call if call == "backward" and task_state(self._task) == "S" else None), place

    def _has_run(self) -> bool:
        """A loop that spends its time in one call is seen at the same place each time."""
        if self._is_main:
            return _has_run_bytecode()
        earlier = self._cpu_time
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):
                self._cpu_time = time.clock_gettime_ns(self._cpu_clock)
                return self._cpu_time != earlier
        return True
