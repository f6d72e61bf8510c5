"""Lets a rank pass the caller's classes and functions to processes of its own.

The problem: a DataLoader worker that is not forked gets its dataset as a plain pickle, which only
names the class. The rank has that class as a copy, from a script, a notebook or a test module. The
worker has nothing under that name.

What does not work: to have the worker import the script runs one without a `__main__` guard again,
and a notebook has no file. To send each class and function by value gives each its own globals, so
that a dataset would not see what `worker_init_fn` has set.

The solution: `multiprocessing`'s pickler, in a rank, names such a definition by its number in the
file that the rank was started from. A worker loads that file when it first meets one. So it has
the definitions as the caller had them, as after an import, and can send their instances back.
"""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple


class Reference(NamedTuple):
    """Stands for a class or function in a pickle."""

    file: str
    number: int
    module: str
    qualified_name: str


# Weak, so that what a function's globals hold is closed when the rank lets go of the function.
_definitions: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()
_references: dict[int, Reference] = {}  # by `id()`, since a metaclass may forbid hashing
_loaded: list[object] = []  # keeps a worker's definitions alive


def adopt(file: str, definitions: Sequence[Any]) -> None:
    """Note the classes and functions that this process has just got by value from `file`."""
    from multiprocessing.reduction import ForkingPickler  # which only ranks need

    for number, item in enumerate(definitions):
        _definitions[file, number] = item
        _references[id(item)] = Reference(file, number, item.__module__, item.__qualname__)
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: pickle.Pickler, item: object) -> Any:
    reference = _references.get(id(item))
    if reference is None or _definitions.get((reference.file, reference.number)) is not item:
        return NotImplemented
    return _look_up, (reference,)


def _look_up(reference: Reference) -> object:
    key = (reference.file, reference.number)
    if key in _definitions:
        return _definitions[key]
    original = _original(reference)
    if original is not None:
        return original
    with open(reference.file, "rb") as file:
        _loaded.append(pickle.load(file))  # which calls `adopt()`
    return _definitions[key]


def _original(reference: Reference) -> object:
    """Return the definition itself, in a process that has it: the caller, or its `Manager`."""
    found: object = sys.modules.get(reference.module)
    for name in reference.qualified_name.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, FunctionType | type) else None
