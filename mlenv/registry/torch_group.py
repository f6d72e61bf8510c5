"""What the registry asks torch, without ever importing it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from sys import modules
from typing import Protocol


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
        self.group = weakref.ref(group)  # so that a group which the user destroys frees its sockets
        # At hand, so that `get_rank()` can ask both questions at a fraction of the cost of torch's.
        self.groups: _Groups = modules["torch.distributed"].group
        self.is_compiling: Callable[[], bool] = modules["torch.compiler"].is_dynamo_compiling

    def is_live(self) -> bool:
        """Tell whether the group is still the default one."""
        return (group := self.groups.WORLD) is not None and group is self.group()

    def close(self, *, failed: bool = False) -> None:
        raise NotImplementedError
