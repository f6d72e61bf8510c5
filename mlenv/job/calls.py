"""Tells which call another thread's frame stands in, and whether that call communicates.

A Python function has a frame of its own, whose module tells. A native method such as `Work.wait()`
has none, and Python shows nobody the object that it was called on. So the call is read back from
the instructions before it, as a path such as `self.pending[].wait`.

A name is no proof: `os.wait` and `Future.wait` are called that too. `confirm_wait()` therefore
follows the path through the frame's variables, and runs none of the program's code to do so.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Literal

from mlenv.job.frames import C10D, module_of, of_error
from mlenv.runtime import dist, torch

Call = Literal[
    "communication",  # for certain
    "wait",  # only its name says so
    "future",  # which may stand for a collective, or for local work
    "backward",
    "gpu",  # which may wait for the GPU
    "other",
]

_COMMUNICATING = (
    C10D,
    "torch.nn.parallel.distributed",
    "torch.distributed.utils",
    "torch.distributed.algorithms.",
    "torch.distributed._functional_collectives",
)
_WAITS = ("wait", "wait_all", "_wait_all")
_GPU_WAITS = ("item", "tolist", "cpu", "to", "cuda", "copy_", "synchronize", "_cuda_synchronize")
_CONVERSIONS = ("float", "int", "bool")
_OPERATORS = re.compile(r"(^|\bops\.)_?c10d(_functional\w*)?(\.|$)")  # as compiled code calls them

# The parts of a path, beside names.
_RESULT = "()"
_ITEM = "[]"
_Path = tuple[str, ...]


def has_come_from_collective(error: BaseException | None) -> bool:
    """Not from a send or `new_group()`, nor from a bare `Work.wait()`, which may be a send's."""
    if error is None or not (stack := of_error(error)):
        return False
    frame = stack[0][0]
    if module_of(frame) == C10D:
        return "async_op" in frame.f_code.co_varnames  # the collectives take it, and only they
    return module_of(frame).startswith((*_COMMUNICATING, "torch.autograd", "torch._ops"))


def kind_of_call(frame: FrameType) -> Call:
    """Tell what the native call is that an innermost frame stands at, as far as names do."""
    while module_of(frame) == "torch._ops" and frame.f_back:
        frame = frame.f_back
    module = module_of(frame)
    if module.startswith(_COMMUNICATING):
        return "communication"
    kind = _kind_of_path(_path_at(frame))
    if kind == "wait" and module == "torch.futures":
        return "future"
    if kind == "wait" and module.startswith("torch.distributed."):
        return "communication"
    return kind


def confirm_wait(frame: FrameType) -> Call:
    """Tell what a call of the kind `wait` is by its object; `wait` if that cannot be found.

    Ask only once the wait is long. Before Python 3.13, a frame keeps a copy of the variables that
    it has shown, and with them their tensors.
    """
    name, *parts = _path_at(frame) or ("",)
    try:
        found = (frame.f_globals | dict(frame.f_locals))[name]
        for part in parts:
            if _is_of_a_group(found):
                return "communication"
            if issubclass(type(found), torch.Future):
                return "future"
            found = _follow(found, part)
    except (AttributeError, LookupError, StopIteration, RuntimeError):
        return "wait"
    return "communication" if _is_of_a_group(found) else "other"


def _is_of_a_group(thing: object) -> bool:
    """Tell a group, its work, a method of either, or a function such as `irecv`."""
    if type(thing) is MethodType:
        thing = thing.__self__
    if type(thing) is FunctionType:
        return thing.__module__ == C10D
    return issubclass(type(thing), (dist.Work, dist.ProcessGroup))


def _follow(thing: object, part: str) -> object:
    """Return an attribute, or any item of a container. Raise if only running code could tell."""
    if part == _RESULT:
        raise LookupError(part)
    if part != _ITEM:
        return inspect.getattr_static(thing, part)
    if type(thing) is dict:
        return next(iter(thing.values()))
    if type(thing) in (list, tuple, deque):
        return next(iter(thing))  # type: ignore[call-overload]
    raise LookupError(part)


def _kind_of_path(path: _Path) -> Call:
    if not path:
        return "other"
    if _OPERATORS.search(".".join(path)):
        return "communication"
    if path[-1] in _WAITS and path != ("os", "wait"):
        return "wait"
    if path[-1] == "run_backward":
        return "backward"
    is_conversion = len(path) == 1 and path[0] in _CONVERSIONS
    return "gpu" if path[-1] in _GPU_WAITS or is_conversion else "other"


# Reading a path from the instructions


class _ByIdentity:
    """A key for a code object. Its own hash fails for constants such as Dynamo's slices."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.code is self.code


def _path_at(frame: FrameType) -> _Path:
    return _paths_in(_ByIdentity(frame.f_code)).get(frame.f_lasti, ())


@functools.lru_cache(maxsize=1024)
def _paths_in(key: _ByIdentity) -> dict[int, _Path]:
    """Return what is called, by the offsets at which a frame can stand."""
    paths: dict[int, _Path] = {}
    names = (*key.code.co_names, *key.code.co_varnames)
    if all(_kind_of_path((name,)) == "other" for name in names):
        return paths
    steps = list(dis.get_instructions(key.code))
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        if step.opname.startswith(("CALL", "PRECALL")):
            path = tuple(_callee(steps[:index], step))[::-1]
            paths |= dict.fromkeys(range(step.offset, following.offset), path)
    return paths


def _callee(earlier: Sequence[dis.Instruction], call: dis.Instruction) -> Iterator[str]:
    """Yield the parts of the path that `call` calls, last first.

    Going backwards, an instruction's arguments come before the thing that it is applied to. They
    are skipped by adding up how many values each instruction leaves on the stack.
    """
    to_skip = _argument_count(call)
    for step in reversed(earlier):
        if to_skip:
            to_skip -= _values_left_by(step)
            if to_skip < 0:  # one instruction has loaded two variables, and ours is the first
                yield str(step.argval[0]) if isinstance(step.argval, tuple) else ""
                return
        elif step.opname in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG"):
            continue
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield step.argval
        elif step.opname.startswith("CALL"):
            yield _RESULT
            to_skip = _argument_count(step)
        elif step.opname == "BINARY_SUBSCR" or step.argrepr == _ITEM:
            yield _ITEM
            to_skip = 1
        else:
            is_two_variables = "FAST" in step.opname and isinstance(step.argval, tuple)
            yield step.argval[1] if is_two_variables else str(step.argval)
            return


def _argument_count(call: dis.Instruction) -> int:
    if call.opname.endswith("_EX"):  # a tuple, and perhaps a dict
        return 2 if call.arg is None else 1 + call.arg
    return (call.arg or 0) + call.opname.endswith("_KW")


def _values_left_by(step: dis.Instruction) -> int:
    """Python 3.11 splits a call into PRECALL and CALL. Count all of it at the second."""
    if step.opname == "PRECALL":
        return 0
    if step.opname == "CALL":
        return -1 - (step.arg or 0)
    return dis.stack_effect(step.opcode, step.arg)
