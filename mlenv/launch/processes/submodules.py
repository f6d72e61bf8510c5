"""Keeps cloudpickle from making a rank import submodules that its function does not use.

The problem: a function that uses a package is pickled with each imported submodule whose name is
among the function's names. So `torch.tensor` is taken for `torch.distributed.tensor`, whose import
costs each rank seconds.

What does not work: dropping all of them breaks a function that does use `logging.config`.

The solution: look at the instruction before each attribute, which tells whose attribute it is.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


def drop_unused(function: FunctionType, reduced: tuple[Any, ...]) -> None:
    """Shorten the list of submodules in what cloudpickle has `reduced` the function to."""
    _, slots = reduced[2]  # the function's state
    submodules = slots.get("_cloudpickle_submodules", [])
    submodules[:] = [module for module in submodules if _may_use(function, module)]


def _may_use(function: FunctionType, submodule: ModuleType) -> bool:
    parent, _, name = submodule.__name__.rpartition(".")
    for load, attribute in _attribute_reads(function.__code__):
        if attribute != name:
            continue
        if load.opname != "LOAD_GLOBAL":
            return True  # it may be anything's
        owner = function.__globals__.get(load.argval)
        if not isinstance(owner, ModuleType) or owner.__name__ == parent:
            return True
    return False


def _attribute_reads(code: CodeType) -> Iterator[tuple[dis.Instruction, str]]:
    """Yield each attribute that `code` reads, after the instruction that loads its owner."""
    for load, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            yield load, step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_reads(constant)
