"""What the registry asks torch, without ever importing it: its group, and whether it compiles."""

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
