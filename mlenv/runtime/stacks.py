"""What a thread's Python stack tells: where it stands, and whether that call communicates.

No frame may be kept, since it holds the program's tensors.
"""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Literal

from mlenv.errors import short_path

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


def innermost_frames() -> dict[int, FrameType]:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # on this Python, a collection inside the call can deadlock
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def of_frame(frame: FrameType | None) -> Stack:
    return list(traceback.walk_stack(frame)) if frame else []


def of_error(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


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
