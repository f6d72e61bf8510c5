"""What a thread's innermost frame tells of a wait, where torch's recorder cannot.

The recorder knows no send or receive, nor the making of a group, and before torch 2.8 nothing of
gloo. It also cannot tell a thread that waits for a pending collective from one that works on. A
native call has no frame, so this goes by the frame's module and the names on its line.
"""

from __future__ import annotations

import dis
import enum
import inspect
import re
from collections import deque
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from mlenv.errors import RendezvousError
from mlenv.job.frames import C10D, module_of, of_error
from mlenv.runtime import dist


class Call(enum.Enum):
    COMMUNICATION = enum.auto()  # for certain
    NAMED_WAIT = enum.auto()  # which may be a `Work`'s, or anything else's
    BACKWARD = enum.auto()
    DESTRUCTION = enum.auto()  # gloo's waits as the call returns, when that has no frame any more
    GPU = enum.auto()  # which may wait for the GPU
    OTHER = enum.auto()


_COMMUNICATING = (
    C10D,
    "torch.nn.parallel.distributed",
    "torch.distributed.utils",
    "torch.distributed.algorithms.",
    "torch.distributed._functional_collectives",
)
_BY_NAME = {
    "wait_tensor": Call.COMMUNICATION,  # as compiled code waits
    "wait": Call.NAMED_WAIT,
    "run_backward": Call.BACKWARD,
    "destroy_process_group": Call.DESTRUCTION,
    "item": Call.GPU,
    "cpu": Call.GPU,
    "_cuda_synchronize": Call.GPU,
}
_TIMED_OUT = re.compile("timed out|timeout|gave up|monitoredBarrier", re.IGNORECASE)
_MOST_FUNCTIONS = 1024

# By the code's id, since its hash fails for constants such as Dynamo's slices.
_lines: dict[int, tuple[CodeType, dict[int | None, list[str]]]] = {}


def kind_of_call(frame: FrameType) -> Call:
    """Tell what an innermost frame may be waiting in."""
    while module_of(frame) == "torch._ops" and frame.f_back:
        frame = frame.f_back
    if module_of(frame).startswith(_COMMUNICATING):
        return Call.COMMUNICATION
    names = _names_on_line(frame)
    return next((kind for name, kind in _BY_NAME.items() if name in names), Call.OTHER)


def is_about_a_group(frame: FrameType) -> bool:
    """Tell whether a name on the frame's line leads to a group or its work. This runs no code.

    Ask only once the wait is long. Before Python 3.13, a frame keeps a copy of the variables that
    it has shown, and with them their tensors.
    """
    variables = frame.f_globals | dict(frame.f_locals)
    found: list[object] = []
    for name in _names_on_line(frame):
        reached = [inspect.getattr_static(each, name, None) for each in found]
        for thing in (variables.get(name), *reached):
            if thing is not None:
                found += _with_first_item(thing)
    return any(map(_is_of_a_group, found))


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


def is_timeout(error: BaseException | None) -> bool:
    """Tell whether a wait for other ranks has run out: a collective's, the store's or ours."""
    if isinstance(error, RendezvousError):
        return (
            error.check == "roll call"
            and not error.is_consequence
            and bool(_TIMED_OUT.search(str(error)))
        )
    if not isinstance(error, RuntimeError):
        return False
    is_stores = type(error).__name__ == "DistStoreError"
    is_backends = "gloo" in str(error) or type(error).__name__ == "DistBackendError"
    return (is_stores or is_backends) and bool(_TIMED_OUT.search(str(error)))


def _names_on_line(frame: FrameType) -> list[str]:
    """Return the variables and attributes in their order. The source may have changed, or lack."""
    code = frame.f_code
    if _BY_NAME.keys().isdisjoint(code.co_names):
        return []
    known = _lines.get(id(code))
    if known is None:
        if len(_lines) >= _MOST_FUNCTIONS:
            _lines.clear()
        known = (code, _names_by_line(code))
        _lines[id(code)] = known
    return known[1].get(frame.f_lineno, [])


def _names_by_line(code: CodeType) -> dict[int | None, list[str]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    names: dict[int | None, list[str]] = {}
    for step in dis.get_instructions(code):
        if "LOAD" in step.opname and step.opcode not in dis.hasconst:
            loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names.setdefault(line_at.get(step.offset), []).extend(map(str, loaded))
    return names


def _with_first_item(thing: object) -> Iterator[object]:
    yield thing
    if type(thing) is dict:
        yield from list(thing.values())[:1]
    elif type(thing) in (list, tuple, deque):
        yield from list(thing)[:1]  # type: ignore[call-overload]


def _is_of_a_group(thing: object) -> bool:
    """Tell a group, its work, or a function such as `irecv`."""
    if type(thing) is FunctionType:
        return thing.__module__ == C10D
    return issubclass(type(thing), (dist.Work, dist.ProcessGroup))
