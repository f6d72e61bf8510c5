"""The stacks of threads and errors, and the user's line in one.

No frame may be kept, since it holds the program's tensors.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType

from mlenv.core.threads import running_threads
from mlenv.errors import short_path
from mlenv.job.status import Status
from mlenv.runtime import torch_private

Stack = Sequence[tuple[FrameType, int]]  # with the line of each; the innermost comes first

C10D = "torch.distributed.distributed_c10d"
UNKNOWN_LINE = "an unknown line"
# Free-threaded 3.13 has no lock around a frame, and crashes if one ends while it is being read.
MAY_READ_RUNNING = not ("free-threading" in sys.version and sys.version_info < (3, 14))
_LIBRARIES = {"torch", "mlenv", *sys.stdlib_module_names}


def innermost_frames() -> dict[int, FrameType]:
    """Return each thread's, by its id."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # on this Python, a collection inside the call can deadlock
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def python_threads() -> set[int | None]:
    """Return the ids of those that Python has started, which torch's own threads are not."""
    listed = {thread.ident for thread in threading.enumerate() if "Dummy" not in thread.name}
    return listed | set(running_threads)


def of_frame(frame: FrameType | None) -> Stack:
    return list(traceback.walk_stack(frame)) if frame else []


def of_running_thread(thread: threading.Thread) -> Stack:
    """Return another thread's stack; nothing where that is not safe to read."""
    if not MAY_READ_RUNNING or thread.ident is None:
        return []
    frames = innermost_frames()
    stack = of_frame(frames.get(thread.ident))
    frames.clear()  # it holds this very frame, which holds it
    return stack


def of_error(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def users_line(stack: Stack) -> str:
    """Return the innermost line that is the user's own, and inside a function also its caller."""
    places = [
        (short_path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in stack
        if module_of(frame).partition(".")[0] not in _LIBRARIES
    ]
    # The user's own code may be installed too.
    places = [place for place in places if f"-packages{os.sep}" not in place[0]] or places
    if not places:
        return UNKNOWN_LINE
    (path, line, function), *callers = places
    if function == "<module>":
        return f"{path}:{line}"
    caller = f", from {callers[0][0]}:{callers[0][1]}" if callers else ""
    return f"{path}:{line} in {function}{caller}"


def with_place(status: Status, stack: Stack) -> Status:
    """Add the user's line, and the DataLoader worker that is awaited there."""
    status = replace(status, where=users_line(stack))
    frame = awaits_loader(stack)
    if frame is None:
        return status
    pid = torch_private.awaited_worker(frame)
    detail = f"a DataLoader worker (pid {pid})" if pid else "a DataLoader worker"
    return replace(status, detail=detail, worker=pid)


def awaits_loader(stack: Stack) -> FrameType | None:
    """Return the frame in which a DataLoader waits for its workers, if there is one."""
    for frame, _ in stack:
        is_loaders = module_of(frame) == "torch.utils.data.dataloader"
        if is_loaders and frame.f_code.co_name == "_get_data":
            return frame
    return None
