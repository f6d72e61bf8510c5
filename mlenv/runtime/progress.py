"""Whether the thread that called `init()` waits for communication, and goes no further."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections import deque
from types import FrameType

from mlenv.runtime import stacks
from mlenv.runtime.channels import TICK
from mlenv.runtime.stacks import Call, Stack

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


def task_state(path: str) -> str:
    """Return the letter that Linux has for a process or thread, such as S for asleep."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{path}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0].decode()
    return ""


class Progress:
    """Made in the thread to be watched, and sampled from another."""

    def __init__(self, *, on_gpu: bool) -> None:
        self.call: Call | None = None  # that it may be waiting in; None if it is not
        self.still_since = 0.0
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
        return sum(self._waits) / max(1, len(self._waits))

    def stack(self) -> Stack:
        return stacks.of_frame(self._frame())

    def sample(self, now: float, *, is_in_long_wait: bool) -> None:
        call, place = self._look()
        if call is None or place != self._place or self._has_run():
            self.still_since = now
        self.call, self._place = call, place
        self._waits.append(is_in_long_wait or call not in (None, "other"))

    def _frame(self) -> FrameType | None:
        frames = stacks.innermost_frames()
        frame = frames.get(self.thread)
        if self._on_gpu and frame and stacks.kind_of_call(frame) == "backward":
            # There a thread of autograd's does the work, and has frames while it runs Python.
            ours = {each.ident for each in threading.enumerate() if "Dummy" not in each.name}
            frame = next((frames[thread] for thread in frames.keys() - ours), frame)
        frames.clear()  # it holds this very frame, which holds it
        return frame

    def _look(self) -> tuple[Call | None, tuple[int, int] | None]:
        if (frame := self._frame()) is None:
            return None, None
        call, place = stacks.kind_of_call(frame), (id(frame.f_code), frame.f_lasti)
        del frame
        if call == "communication":
            return call, place
        if self._on_gpu:
            # Once the GPU's queue is full, any of torch's calls spins until there is room.
            return (call if call != "other" or task_state(self._task) == "R" else None), place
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
