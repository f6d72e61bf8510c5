"""Makes the default group. Several ranks first meet for that: see `rendezvous/joining.py`."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mlenv.core.fields import LOOPBACK, RANK, WORLD_SIZE
from mlenv.core.log import debug
from mlenv.core.values import Values, known
from mlenv.registry.current import current
from mlenv.registry.exports import export_topology
from mlenv.registry.resolution import Resolution
from mlenv.registry.torch_bridge import default_group
from mlenv.runtime import device as devices
from mlenv.runtime import hooks, interfaces, torch_private
from mlenv.runtime.options import TORCHS_TIMEOUT, Options
from mlenv.runtime.teardown import free_earlier_groups


class Creation:
    """The steps of making the group that a lone process and one of several have in common."""

    device: torch.device  # once it is selected

    def __init__(
        self, resolution: Resolution, values: Values, choice: devices.DeviceChoice, options: Options
    ) -> None:
        self.resolution = resolution
        self.values = values  # a roll call adds to them
        self.choice = choice
        self.options = options
        self.launcher = resolution.launcher_in_use()

    @property
    def rank(self) -> int:
        return self.values[RANK].get()

    @property
    def size(self) -> int:
        return self.values[WORLD_SIZE].get()

    def clear_earlier_groups(self) -> None:
        """Let go of what a parent process or an earlier `init()` has left."""
        if default_group() is not None:
            dist.group.WORLD = None  # a copy left by fork; destroying it could harm the parent
        free_earlier_groups()

    def make_alone(self) -> None:
        """Make a group of one, which needs no network."""
        self.clear_earlier_groups()
        self.select_device(is_compared=False)
        hooks.before_private_group.run()
        torch_private.forget_failed_groups()
        self.make_group(_private_store())
        self.take_groups_numbers()
        export_topology(self.values, self.resolution)

    def select_device(self, place_on_gpus: int = 0, *, is_compared: bool) -> None:
        """Make this rank's device the current one. See `device.choose_index()`."""
        self.device = self.choice.device(
            self.values, self.launcher, place_on_gpus, is_compared=is_compared
        )
        devices.select(self.device)
        backends = self.choice.backends
        interfaces.check_named(
            os.environ,
            current().origin_of,
            gloo="gloo" in backends,
            nccl="nccl" in backends and self.size > 1,
        )

    def make_group(self, rendezvous: dist.Store | str) -> None:
        """Call `init_process_group` with a store, or with an init method."""
        devices.select(self.device)  # each thread has a current device of its own
        timeout = self.options.timeout
        arguments: dict[str, Any] = dict(self.options.for_torch)
        if isinstance(rendezvous, str):
            arguments["init_method"] = rendezvous
        else:
            rendezvous.set_timeout(timedelta(seconds=timeout or TORCHS_TIMEOUT))
            arguments["store"] = rendezvous
        if timeout:
            arguments["timeout"] = timedelta(seconds=timeout)
        if self.choice.needs_binding() and arguments.get("device_id") is None:
            arguments["device_id"] = self.device
        backend = self.choice.torch_backend
        debug("rank %d of %d makes a %s group on %s", self.rank, self.size, backend, self.device)
        dist.init_process_group(backend, rank=self.rank, world_size=self.size, **arguments)

    def take_groups_numbers(self) -> None:
        """Follow the group where it has numbered the ranks itself, as MPI's and XLA's do."""
        rank = dist.get_rank()
        size = dist.get_world_size()
        if (rank, size) == (self.rank, self.size):
            return
        source = "the process group"
        self.values = Values(
            *self.values, known(RANK, rank, source), known(WORLD_SIZE, size, source)
        )
        export_topology(self.values, self.resolution)


def _private_store() -> dist.Store:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    # Windows, whose torch has no libuv until that is its only server.
    return dist.TCPStore(LOOPBACK, 0, 1, True, use_libuv=torch.__version__ >= "2.16.dev0")
