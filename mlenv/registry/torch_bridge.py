"""What the registry knows of torch's default process group, without ever importing torch."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from sys import modules
from typing import Protocol

_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open once CUDA or ROCm has started


class Group(Protocol):
    """The part of `torch.distributed.ProcessGroup` that the registry uses."""

    def rank(self) -> int: ...
    def size(self) -> int: ...


class _Groups(Protocol):
    """`torch.distributed.group`."""

    WORLD: Group | None


def default_group() -> Group | None:
    """Return the default group. A program that has not imported torch has none."""
    if "torch.distributed" not in modules:
        return None
    try:
        groups: _Groups = modules["torch.distributed"].group
    except AttributeError:  # it is still being imported
        return None
    return groups.WORLD


def has_started_gpu() -> bool:
    """Tell whether the driver has: its GPUs are then settled, and a fork cannot use them.

    `torch.cuda.is_available()` is enough for that, after which torch still says that it has not.
    """
    if "torch.cuda" in modules and modules["torch.cuda"].is_initialized():
        return True
    with contextlib.suppress(OSError):
        files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return any(file in _DRIVER_FILES for file in files)
    return False


class BaseSession:
    """The registry's part of what an `init()` has begun: the default group of that moment."""

    context: object  # what `init()` has returned, which is a `Topology`

    def __init__(self, group: Group, site: str) -> None:
        self.site = site  # of the call of `init()`
        self.rank = group.rank()
        self.world_size = group.size()
        self.is_master = self.rank == 0
        # These two are kept at hand, since `get_rank()` needs them at each call.
        self._is_compiling: Callable[[], bool] = modules["torch.compiler"].is_dynamo_compiling
        self._torch_groups: _Groups = modules["torch.distributed"].group
        self._own_group = weakref.ref(group)  # a group that the user destroys must free its sockets

    def is_live(self) -> bool:
        """Tell whether the group is still the default one."""
        group = self._torch_groups.WORLD
        return group is not None and group is self._own_group()

    def can_answer(self) -> bool:
        """Tell whether the three getters that programs call at every step may take its numbers.

        Traced code may not, since torch 2.7 would compile anew for each group.
        """
        if self._is_compiling():
            return False
        group = self._torch_groups.WORLD  # as `is_live()`, whose call would add a fifth
        return group is not None and group is self._own_group()

    def close(self, error: BaseException | None = None) -> None:
        """End the session. `error` is what has ended it, if anything has."""
        raise NotImplementedError
