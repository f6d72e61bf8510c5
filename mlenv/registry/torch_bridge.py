"""What the registry asks torch, without ever importing it: its group, and whether it compiles."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from sys import modules
from types import ModuleType
from typing import Protocol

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

    context: object  # what `init()` has returned, which is a `Topology`

    def __init__(self, group: Group, site: str) -> None:
        self.site = site
        self.rank, self.world_size = group.rank(), group.size()
        self.is_master = self.rank == 0
        groups: _Groups = modules["torch.distributed"].group
        self.is_compiling: Callable[[], bool] = modules["torch.compiler"].is_dynamo_compiling
        # At hand for `get_rank()`. Weak, so that a group which the user destroys frees its sockets.
        self.probes = groups, weakref.ref(group)

    def is_live(self) -> bool:
        """Tell whether the group is still the default one."""
        groups, ours = self.probes
        return (group := groups.WORLD) is ours() and group is not None

    def close(self, error: BaseException | None = None) -> None:
        raise NotImplementedError


def for_tracing(get: Callable[[], T]) -> Callable[[], T]:
    """Return what traced code calls in place of `get`, which torch cannot trace.

    When traced code reads a module's attribute, torch takes the result as a constant, and reads
    the attribute again before each later call. Here that calls the real getter, so the graph is
    compiled anew exactly when the answer has changed.
    """
    never_traced = functools.cache(lambda: modules["torch.compiler"].disable(get))

    def attribute(name: str) -> object:
        if name != "answer":
            raise AttributeError(name)
        return never_traced()()

    holder = ModuleType(f"{__name__}.holder")
    vars(holder)["__getattr__"] = attribute
    return lambda: holder.answer


def traceable(get: Callable[[], T]) -> Callable[[], T]:
    """Let `torch.compile` call a getter whose answer cannot be cached."""
    traced = for_tracing(get)
    return functools.wraps(get)(lambda: traced() if is_compiling() else get())
