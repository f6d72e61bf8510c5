"""Tells whether the call that another thread's frame stands in communicates.

A Python function has a frame of its own, whose module tells. Of a native method only the path is
known, such as `self.pending[].wait`: see `call_paths.py`.

A name is no proof: `os.wait` and `Future.wait` are called that too. `confirm_wait()` therefore
follows the path through the frame's variables, and runs none of the program's code to do so.
"""

from __future__ import annotations

import enum
import inspect
import re
from collections import deque
from types import FrameType, FunctionType, MethodType

from mlenv.job.call_paths import ITEM, RESULT, Path, path_at
from mlenv.job.frames import C10D, module_of, of_error
from mlenv.runtime import dist, torch


class Call(enum.Enum):
    COMMUNICATION = enum.auto()  # for certain
    NAMED_WAIT = enum.auto()  # only its name says so
    FUTURE = enum.auto()  # which may stand for a collective, or for local work
    BACKWARD = enum.auto()
    GPU = enum.auto()  # which may wait for the GPU
    OTHER = enum.auto()


_COMMUNICATING = (
    C10D,
    "torch.nn.parallel.distributed",
    "torch.distributed.utils",
    "torch.distributed.algorithms.",
    "torch.distributed._functional_collectives",
)
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_WAITS = ("wait", "wait_all", "_wait_all")
_GPU_WAITS = ("item", "tolist", "cpu", "to", "cuda", "copy_", "synchronize", "_cuda_synchronize")
_CONVERSIONS = ("float", "int", "bool")
_OPERATORS = re.compile(r"(^|\bops\.)_?c10d(_functional\w*)?(\.|$)")  # as compiled code calls them


def has_come_from_collective(error: BaseException | None) -> bool:
    """Tell whether a collective has raised `error`.

    A send is none, nor is `new_group()`, nor a bare `Work.wait()`, which may be a send's.
    """
    stack = of_error(error) if error else []
    if not stack:
        return False
    frame, _ = stack[0]
    if module_of(frame) == C10D:
        return "async_op" in frame.f_code.co_varnames  # the collectives take it, and only they
    return module_of(frame).startswith((*_COMMUNICATING, "torch.autograd", "torch._ops"))


def kind_of_call(frame: FrameType) -> Call:
    """Tell what the native call is that an innermost frame stands at, as far as names do."""
    while module_of(frame) == "torch._ops" and frame.f_back:
        frame = frame.f_back
    module = module_of(frame)
    if module.startswith(_COMMUNICATING):
        return Call.COMMUNICATION
    kind = _kind_of_path(path_at(frame, _is_of_interest))
    if kind is Call.NAMED_WAIT and module == "torch.futures":
        return Call.FUTURE
    if kind is Call.NAMED_WAIT and module.startswith("torch.distributed."):
        return Call.COMMUNICATION
    return kind


def is_point_to_point(frame: FrameType) -> bool:
    """Tell whether an innermost frame that communicates sends or receives, as a pipeline does."""
    if module_of(frame) == C10D:
        return frame.f_code.co_name in _POINT_TO_POINT
    return module_of(frame).startswith("torch.distributed.pipelining")


def confirm_wait(frame: FrameType) -> Call:
    """Tell what a `NAMED_WAIT` is by its object. It stays that if the object cannot be found.

    Ask only once the wait is long. Before Python 3.13, a frame keeps a copy of the variables that
    it has shown, and with them their tensors.
    """
    name, *parts = path_at(frame, _is_of_interest) or ("",)
    try:
        found = (frame.f_globals | dict(frame.f_locals))[name]
        for part in parts:
            if _is_of_a_group(found):
                return Call.COMMUNICATION
            if issubclass(type(found), torch.Future):
                return Call.FUTURE
            found = _follow(found, part)
    except (AttributeError, LookupError, StopIteration, RuntimeError):
        return Call.NAMED_WAIT
    return Call.COMMUNICATION if _is_of_a_group(found) else Call.OTHER


def _is_of_a_group(thing: object) -> bool:
    """Tell a group, its work, a method of either, or a function such as `irecv`."""
    if type(thing) is MethodType:
        thing = thing.__self__
    if type(thing) is FunctionType:
        return thing.__module__ == C10D
    return issubclass(type(thing), (dist.Work, dist.ProcessGroup))


def _follow(thing: object, part: str) -> object:
    """Return an attribute, or any item of a container. Raise if only running code could tell."""
    if part == RESULT:
        raise LookupError(part)
    if part != ITEM:
        return inspect.getattr_static(thing, part)
    if type(thing) is dict:
        return next(iter(thing.values()))
    if type(thing) in (list, tuple, deque):
        return next(iter(thing))  # type: ignore[call-overload]
    raise LookupError(part)


def _is_of_interest(name: str) -> bool:
    return _kind_of_path((name,)) is not Call.OTHER


def _kind_of_path(path: Path) -> Call:
    if not path:
        return Call.OTHER
    if _OPERATORS.search(".".join(path)):
        return Call.COMMUNICATION
    if path[-1] in _WAITS and path != ("os", "wait"):
        return Call.NAMED_WAIT
    if path[-1] == "run_backward":
        return Call.BACKWARD
    is_conversion = len(path) == 1 and path[0] in _CONVERSIONS
    return Call.GPU if path[-1] in _GPU_WAITS or is_conversion else Call.OTHER
