"""Where the watched thread stands, and for how long it has not moved.

It has not moved if it stands where it stood last time, and has not run at all. For the main thread
`bytecode_probe.py` tells that, and else its CPU clock.

No frame may be kept, since it holds the program's tensors.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from types import FrameType
from typing import NamedTuple

from mlenv.core.process import task_state
from mlenv.job.bytecode_probe import has_main_thread_run
from mlenv.job.calls import Call, kind_of_call
from mlenv.job.channels import TICK
from mlenv.job.frames import (
    MAY_READ_RUNNING,
    Stack,
    awaits_loader,
    innermost_frames,
    of_frame,
    python_threads,
)

# Where running frames cannot be read, a status reads those of a thread that stands this long.
_STILL_ENOUGH_TO_READ = 1.0
_SAMPLES_IN_SHARE = int(60 / TICK)
_COUNTED_AS_WAITING = (Call.COMMUNICATION, Call.NAMED_WAIT, Call.BACKWARD, Call.GPU)


class _Sample(NamedTuple):
    call: Call | None = None  # the kind that the thread may be waiting in; None if it is not
    place: tuple[int, int] | None = None  # the code's id, and the instruction
    is_loading: bool = False


class Sampler:
    """Looks at `thread` from another one."""

    def __init__(self, thread: threading.Thread) -> None:
        assert thread.ident is not None
        self.thread = thread.ident
        self.is_on_gpu = False
        self.still_since = 0.0
        self.has_worked = False  # since the last sample, and not just in a wait for a DataLoader
        self._is_main = thread is threading.main_thread()
        # After a fork, an older Python leaves the main thread with its parent's `native_id`.
        self._task = f"self/task/{os.getpid() if self._is_main else thread.native_id}"
        self._last = _Sample()
        self._sampled_at = 0.0
        self._was_waiting: deque[bool] = deque(maxlen=_SAMPLES_IN_SHARE)
        self._cpu_time = 0
        self._cpu_clock: int | None = None
        if not self._is_main and hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self.thread)

    @property
    def share(self) -> float:
        """Return the share of about the last minute that it has waited, or NaN if unknown."""
        if not MAY_READ_RUNNING:
            return math.nan
        samples = list(self._was_waiting)
        return samples.count(True) / max(1, len(samples))

    def stack(self) -> Stack:
        return of_frame(self._frame()) if self._may_read_frames() else []

    def current_call(self) -> Call | None:
        """Return the kind of call that it may be waiting in, or None if it is not waiting."""
        if MAY_READ_RUNNING:
            return self._last.call
        return self._look().call if self._may_read_frames() else None

    def sample(self, now: float, *, is_in_long_wait: bool) -> None:
        self._sampled_at = now
        has_run = self._has_run()
        if not MAY_READ_RUNNING:
            self.has_worked = has_run
            if has_run:
                self.still_since = now
            return
        sample = self._look()
        self.has_worked = has_run and not sample.is_loading
        if sample.call is None or sample.place != self._last.place or has_run:
            self.still_since = now
        self._last = sample
        self._was_waiting.append(is_in_long_wait or sample.call in _COUNTED_AS_WAITING)

    def _may_read_frames(self) -> bool:
        if MAY_READ_RUNNING:
            return True
        if self._has_run():  # since the last sample
            self.still_since = self._sampled_at
        return self._sampled_at - self.still_since >= _STILL_ENOUGH_TO_READ

    def _frame(self) -> FrameType | None:
        frames = innermost_frames()
        frame = frames.get(self.thread)
        if self.is_on_gpu and frame and kind_of_call(frame) is Call.BACKWARD:
            # There a thread of autograd's does the work, and has frames while it runs Python.
            autograds = frames.keys() - python_threads()
            if autograds:
                frame = frames[autograds.pop()]
        frames.clear()  # it holds this very frame, which holds it
        return frame

    def _look(self) -> _Sample:
        frame = self._frame()
        if frame is None:
            return _Sample()
        call = kind_of_call(frame)
        place = (id(frame.f_code), frame.f_lasti)
        is_loading = awaits_loader(of_frame(frame)) is not None
        del frame
        return _Sample(call if self._may_wait_in(call) else None, place, is_loading)

    def _may_wait_in(self, call: Call) -> bool:
        if call in (Call.COMMUNICATION, Call.NAMED_WAIT):
            return True
        if self.is_on_gpu:
            # Any instruction may wait for the GPU: `if loss.isnan()`, `x[mask]`, a full queue.
            return True
        # On the CPU this thread does the backward pass itself, and sleeps only for the others.
        return call is Call.BACKWARD and task_state(self._task) == "S"

    def _has_run(self) -> bool:
        """Tell whether the thread has run since the last call."""
        if self._is_main:
            return has_main_thread_run()
        earlier = self._cpu_time
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):  # the thread has ended
                self._cpu_time = time.clock_gettime_ns(self._cpu_clock)
                return self._cpu_time != earlier
        return True
