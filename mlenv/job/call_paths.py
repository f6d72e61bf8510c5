"""Reads from a frame's instructions what it is calling, as a path such as `self.pending[].wait`.

The problem: a thread that is blocked in a native method such as `Work.wait()` has no frame for it.
Its innermost frame is the caller's, and Python shows nobody that frame's stack of values.

What does not work: the source line may be absent, as for compiled code, or hold several calls. A
profile function would name the method, but slows every call of the program.

The solution: the frame's `f_lasti` is the call instruction. Going backwards from there, its
arguments come first, and are skipped by adding up how many values each instruction leaves on the
stack. What comes before them has loaded the callee, from its last attribute back to a variable.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType

# The parts of a path, beside names.
RESULT = "()"
ITEM = "[]"
Path = tuple[str, ...]

_LOADS_NOTHING = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")


def path_at(frame: FrameType, is_of_interest: Callable[[str], bool]) -> Path:
    """Return what `frame` is calling. Nothing if it is not, or its code has no name of interest."""
    return _paths_in(_ByIdentity(frame.f_code), is_of_interest).get(frame.f_lasti, ())


class _ByIdentity:
    """A key for a code object. Its own hash fails for constants such as Dynamo's slices."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.code is self.code


@functools.lru_cache(maxsize=1024)
def _paths_in(key: _ByIdentity, is_of_interest: Callable[[str], bool]) -> dict[int, Path]:
    """Return what is called, by the offsets at which a frame can stand."""
    paths: dict[int, Path] = {}
    if not any(map(is_of_interest, (*key.code.co_names, *key.code.co_varnames))):
        return paths
    steps = list(dis.get_instructions(key.code))
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        if step.opname.startswith(("CALL", "PRECALL")):
            # No slice: torch.compile writes functions so long that the copies would take minutes.
            earlier = (steps[position] for position in reversed(range(index)))
            backwards = tuple(_callee(earlier, step))
            # A call is followed by its caches, and a frame may stand at any of those.
            paths |= dict.fromkeys(range(step.offset, following.offset), backwards[::-1])
    return paths


def _callee(earlier: Iterable[dis.Instruction], call: dis.Instruction) -> Iterator[str]:
    """Yield the parts of the path that `call` calls, last first as `earlier` is."""
    values_to_skip = _argument_count(call)
    for step in earlier:
        if values_to_skip:
            values_to_skip -= _values_left_by(step)
            if values_to_skip < 0:  # one instruction has loaded two variables, and ours is first
                yield str(step.argval[0]) if isinstance(step.argval, tuple) else ""
                return
        elif step.opname in _LOADS_NOTHING:
            continue
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield step.argval
        elif step.opname.startswith("CALL"):
            yield RESULT
            values_to_skip = _argument_count(step)
        elif step.opname == "BINARY_SUBSCR" or step.argrepr == ITEM:
            yield ITEM
            values_to_skip = 1  # the index
        else:
            is_two_variables = "FAST" in step.opname and isinstance(step.argval, tuple)
            yield step.argval[1] if is_two_variables else str(step.argval)
            return


def _argument_count(call: dis.Instruction) -> int:
    """Return how many values lie above the callee on the stack."""
    if call.opname.endswith("_EX"):  # a tuple, and perhaps a dict
        return 2 if call.arg is None else 1 + call.arg
    count = call.arg or 0
    if call.opname.endswith("_KW"):
        count += 1  # the tuple of the keywords
    return count


def _values_left_by(step: dis.Instruction) -> int:
    """Python 3.11 splits a call into PRECALL and CALL. Count all of it at the second."""
    if step.opname == "PRECALL":
        return 0
    if step.opname == "CALL":
        return -1 - (step.arg or 0)
    return dis.stack_effect(step.opcode, step.arg)
