"""Where the thread that called `init()` stands, and whether it waits there for communication.

No frame may be kept, since it holds the program's tensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import gc
import itertools
import math
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Literal

from mlenv.core.process import task_state
from mlenv.errors import short_path
from mlenv.runtime.messages import TICK

Stack = Sequence[tuple[FrameType, int]]  # with the line of each; the innermost comes first
Call = Literal["communication", "backward", "gpu", "other"]

C10D = "torch.distributed.distributed_c10d"
_COMMUNICATING = (
    *(C10D, "torch.nn.parallel.distributed", "torch.distributed.utils"),
    *("torch.distributed.algorithms.", "torch.distributed._functional_collectives"),
)
_WAITS = ("wait", "wait_all", "_wait_all")
_GPU_WAITS = ("item", "tolist", "cpu", "to", "cuda", "copy_", "synchronize", "_cuda_synchronize")
_CONVERSIONS = ("float", "int", "bool")
_OPERATORS = re.compile(r"(^|\bops\.)_?c10d(_functional\w*)?(\.|$)")  # as compiled code calls them
_LIBRARIES = {"torch", "mlenv", *sys.stdlib_module_names}

# Free-threaded 3.13 has no lock around a frame, and crashes if one ends while it is being read.
# So there no sample reads frames, and a status reads only those of a thread that stands still.
_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_MAY_READ_RUNNING_FRAMES = not (_IS_FREE_THREADED and sys.version_info < (3, 14))
_STILL_ENOUGH_TO_READ = 1.0


def innermost_frames() -> dict[int, FrameType]:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # on this Python, a collection inside the call can deadlock
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def python_threads() -> set[int | None]:
    """Return the ids of those that Python has started, which torch's own threads are not."""
    return {thread.ident for thread in threading.enumerate() if "Dummy" not in thread.name}


def of_frame(frame: FrameType | None) -> Stack:
    return list(traceback.walk_stack(frame)) if frame else []


def of_error(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def has_come_from_collective(error: BaseException | None) -> bool:
    """Not from a send or `new_group()`, nor from a bare `Work.wait()`, which may be a send's."""
    if error is None or not (stack := of_error(error)):
        return False
    frame = stack[0][0]
    if module_of(frame) == C10D:
        return "async_op" in frame.f_code.co_varnames  # the collectives take it, and only they
    return module_of(frame).startswith((*_COMMUNICATING, "torch.autograd", "torch._ops"))


def users_line(stack: Stack) -> str:
    places = [
        (short_path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in stack
        if module_of(frame).partition(".")[0] not in _LIBRARIES
    ]
    # The user's own code may be installed too.
    places = [place for place in places if f"-packages{os.sep}" not in place[0]] or places
    if not places:
        return "an unknown line"
    (path, line, function), *callers = places
    if function == "<module>":
        return f"{path}:{line}"
    caller = f", from {callers[0][0]}:{callers[0][1]}" if callers else ""
    return f"{path}:{line} in {function}{caller}"


def kind_of_call(frame: FrameType) -> Call:
    """Tell what the native call is that an innermost frame stands at."""
    while module_of(frame) == "torch._ops" and frame.f_back:
        frame = frame.f_back
    if module_of(frame).startswith(_COMMUNICATING):
        return "communication"
    return _kinds_of_calls(frame.f_code).get(frame.f_lasti, "other")


@functools.lru_cache(maxsize=1024)
def _kinds_of_calls(code: CodeType) -> dict[int, Call]:
    """By the offsets at which a frame can stand. `Work.wait()` has no frame of its own."""
    kinds: dict[int, Call] = {}
    if not any(_kind_of_name(name) != "other" for name in code.co_names):
        return kinds
    steps = list(dis.get_instructions(code))
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        if step.opname.startswith(("CALL", "PRECALL")):
            kind = _kind_of_name(".".join(reversed(list(_callee(steps, index)))))
            kinds |= dict.fromkeys(range(step.offset, following.offset), kind)
    return kinds


def _callee(steps: Sequence[dis.Instruction], index: int) -> Iterator[str]:
    """Yield the names in what the instruction at `index` calls, last first."""
    call = steps[index]
    arguments = (call.arg or 0) + call.opname.endswith("_KW")
    if call.opname.endswith("_EX"):  # a tuple, and perhaps a dict
        arguments = 2 if call.arg is None else 1 + call.arg
    index -= steps[index - 1].opname == "PRECALL"  # on Python 3.11, the first half of the call
    for step in map(steps.__getitem__, range(index - 1, -1, -1)):
        if arguments > 0 or step.opname in ("PUSH_NULL", "EXTENDED_ARG"):
            arguments -= dis.stack_effect(step.opcode, step.arg)
            continue
        yield str(step.argval)
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return


def _kind_of_name(dotted: str) -> Call:
    last = dotted.rpartition(".")[2]
    if _OPERATORS.search(dotted) or (last in _WAITS and dotted != "os.wait"):
        return "communication"
    if last == "run_backward":
        return "backward"
    return "gpu" if last in _GPU_WAITS or dotted in _CONVERSIONS else "other"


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
        self._waits.append(is_in_long_wait or call not in (None, "other"))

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
        if call == "communication":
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
