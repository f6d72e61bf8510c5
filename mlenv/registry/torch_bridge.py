"""What the registry asks torch, without ever importing it: its group, and whether it compiles."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from sys import modules
from types import ModuleType
from typing import Protocol, cast

from mlenv.core.fields import T


class Group(Protocol):
    def rank(self) -> int: ...
    def size(self) -> int: ...


class _Groups(Protocol):
    WORLD: Group | None


def default_group() -> Group | None:
    if "torch.distributed" not in modules:
        return None
    try:
        groups: _Groups = modules["torch.distributed"].group
    except AttributeError:  # it is still being imported
        return None
    return groups.WORLD


def is_compiling() -> bool:
    """Tell whether `torch.compile` is tracing the caller."""
    try:
        return "torch.compiler" in modules and modules["torch.compiler"].is_dynamo_compiling()
    except AttributeError:  # it is still being imported
        return False


class BaseSession:
    """The registry's part of what an `init()` has begun: the default group of that moment."""

    def __init__(self, group: Group, site: str) -> None:
        self.site = site
        self.rank, self.world_size = group.rank(), group.size()
        self.is_master = self.rank == 0
        groups: _Groups = modules["torch.distributed"].group
        is_compiling: Callable[[], bool] = modules["torch.compiler"].is_dynamo_compiling
        # At hand for `get_rank()`. Weak, so that a group which the user destroys frees its sockets.
        self.probes = is_compiling, groups, weakref.ref(group)

    def is_live(self) -> bool:
        """Tell whether the group is still the default one."""
        _, groups, ours = self.probes
        return (group := groups.WORLD) is ours() and group is not None

    def close(self, error: BaseException | None = None) -> None:
        raise NotImplementedError


# Torch cannot trace how a value is found. But when traced code reads a module's attribute, torch
# takes the result as a constant, and reads the attribute again before each later call. So a traced
# getter reads an attribute that calls the real getter: the graph is compiled anew exactly when the
# answer has changed.
_getters: dict[str, Callable[[], object]] = {}


@functools.cache
def _never_traced(name: str) -> Callable[[], object]:
    return cast("Callable[[], object]", sys.modules["torch.compiler"].disable(_getters[name]))


def _answer(name: str) -> object:
    if name not in _getters:
        raise AttributeError(name)
    return _never_traced(name)()


_answers = ModuleType(f"{__name__}.answers")
vars(_answers)["__getattr__"] = _answer


def guarded(get: Callable[[], T]) -> Callable[[], T]:
    """Return what traced code calls in place of `get`."""
    name = f"answer_{id(get)}"
    _getters[name] = get

    def traced() -> T:
        answer: T = getattr(_answers, name)
        return answer

    return traced


def traceable(get: Callable[[], T]) -> Callable[[], T]:
    """Let `torch.compile` call a getter whose answer cannot be cached."""
    traced = guarded(get)
    return functools.wraps(get)(lambda: traced() if is_compiling() else get())
