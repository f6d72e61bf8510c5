"""Makes the default group: alone, after a roll call, or through torch's own rendezvous."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mlenv.core.fields import LOCAL, LOCAL_RANK, NODE, RANK, WORLD_SIZE
from mlenv.core.parsers import LOOPBACK
from mlenv.core.values import Values, known
from mlenv.errors import ConfigError
from mlenv.registry.checks import check_ranges
from mlenv.registry.current import current
from mlenv.registry.exports import export_topology
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import state
from mlenv.registry.torch_bridge import default_group
from mlenv.rendezvous import network, roster
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.links import Meeting
from mlenv.rendezvous.protocol import Admission, Readiness
from mlenv.rendezvous.roll_call import RollCall
from mlenv.rendezvous.waiting import Deadline, Overdue
from mlenv.runtime import device as devices
from mlenv.runtime.attempt import Attempt, TorchRendezvous, explained, take_suspended
from mlenv.runtime.shared_settings import (
    gloo_connects_lazily,
    gloo_interface_count,
    shared_settings,
)
from mlenv.runtime.torch_private import forget_failed_groups

# These go wrong, ignite in silence, unless `dist.get_backend()` is a single name such as "nccl".
_NEED_PLAIN_BACKEND = ("ignite", "detectron2")
_TORCHS_TIMEOUT = timedelta(minutes=30)


class Creation:
    device: torch.device

    def __init__(
        self,
        resolution: Resolution,
        values: Values,
        placement: devices.Placement,
        kwargs: dict[str, Any],
        resources: contextlib.ExitStack,
    ) -> None:
        self.values = values
        self._resolution, self._launcher = resolution, resolution.launcher_in_use()
        self._placement, self._resources = placement, resources
        self._rank, self._size = values[RANK].get(), values[WORLD_SIZE].get()
        self._kwargs = dict(kwargs)

    def run(self, endpoint: Endpoint | None, timeout: float, *, roll_call: bool) -> Meeting | None:
        if default_group() is not None:
            dist.group.WORLD = None  # a copy left by fork; destroying it could harm the parent
        if self._size > 1 and not (endpoint and roll_call):
            self._without_roll_call(endpoint, timeout)
            return None
        take_suspended()
        if endpoint:
            return self._after_roll_call(endpoint, timeout)
        self._prepare()
        if self._needs_plain_backend():
            self._use_plain_backend()
        forget_failed_groups()
        self._make_group(store=_private_store())
        return None

    def _prepare(self, place_on_gpus: int = 0) -> None:
        self.device = self._placement.device(self.values, self._launcher, place_on_gpus)
        devices.select(self.device)
        backends, exports = self._placement.backends, current().inputs.assigned
        nccl = "nccl" in backends and self._size > 1
        network.check_named(gloo="gloo" in backends, nccl=nccl, exports=exports)

    def _make_room(self, *, hosts_store: bool) -> bool:
        """The store has a connection to each rank, and so has gloo on each of its interfaces."""
        connects_all = "gloo" in self._placement.backends and not gloo_connects_lazily()
        for_each_rank = hosts_store + (gloo_interface_count() if connects_all else 0)
        return network.make_room(for_each_rank * self._size, self._size)

    def _needs_plain_backend(self) -> bool:
        return self._placement.has_added_cpu and any(n in sys.modules for n in _NEED_PLAIN_BACKEND)

    def _use_plain_backend(self) -> None:
        if self._placement.has_added_cpu:
            backend = self._placement.backend
            self._placement = dataclasses.replace(self._placement, torch_backend=backend)
            self._kwargs.setdefault("timeout", _TORCHS_TIMEOUT)  # NCCL's own default is shorter

    def _make_group(self, **rendezvous: Any) -> None:
        devices.select(self.device)  # each thread has a current device of its own
        if "store" in rendezvous:
            rendezvous["store"].set_timeout(self._kwargs.get("timeout", _TORCHS_TIMEOUT))
        arguments = {"rank": self._rank, "world_size": self._size, **rendezvous, **self._kwargs}
        dist.init_process_group(self._placement.torch_backend, **arguments)

    def _after_roll_call(self, endpoint: Endpoint, timeout: float) -> Meeting | None:
        if LOCAL_RANK in self.values:
            self._placement.device(self.values, self._launcher)  # too few GPUs need no waiting
        call = RollCall(
            self._resolution,
            self.values,
            endpoint,
            timeout,
            uses_gloo="gloo" in self._placement.backends,
            gpus=self._placement.bound_gpus(self._launcher),
        )
        self._resources.callback(call.close)
        has_room = self._make_room(hosts_store=call.hosts_store())
        admission = call.check_in(has_room_for_links=has_room)
        try:
            self._fill_in(admission)
            self._prepare(admission.place_on_gpus)
            readiness = self._readiness(call)
        except Exception as error:
            call.withdraw(error)
            raise
        if call.confirm(readiness).plain_backend:
            self._use_plain_backend()
        if interface := call.interface_for_gloo():
            state.export({network.GLOO: (interface, "the route to the master")})

        export_topology(self.values, self._resolution)
        deadline, awaited = Deadline(timeout), f"{self._placement.backend} to connect the ranks"
        advice = (
            "Every rank reached the master, so one has died since, or ranks cannot reach each "
            "other. Open the ports between the nodes, or name their network in "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
        )
        attempt = Attempt(
            lambda: self._make_group(store=call.store_for_torch()), call.connections.cut
        )
        with explained(self._rank, deadline, awaited, advice, "interface") as describe:
            try:
                attempt.wait(deadline, describe)
                _await_all_connected(deadline)
            except BaseException:
                attempt.abandon()
                raise
        return call.meeting()

    def _fill_in(self, admission: Admission) -> None:
        local = admission.local_rank, admission.local_world_size
        for pair, numbers in ((LOCAL, local), (NODE, (admission.node_rank, admission.num_nodes))):
            counted = [known(f, n, "the roll call") for f, n in zip(pair, numbers, strict=True)]
            merged = Values(*counted, *self.values.only(pair))
            try:
                check_ranges(merged)
            except ConfigError:
                # The launcher's nodes are not the hosts, as with a container for each rank.
                if LOCAL_RANK in pair and LOCAL_RANK not in self.values:
                    raise
            else:
                self.values = Values(*self.values, *merged)

    def _readiness(self, call: RollCall) -> Readiness:
        backend = self._placement.backend
        return Readiness(
            self._rank,
            backend,
            str(self.device),
            gpu="" if backend == "gloo" else devices.physical_id(self.device),
            problem="",
            settings=roster.encode(shared_settings(self._placement.backends, self._size)),
            is_cut_off=call.is_cut_off(),
            is_linked=call.link(),
            needs_plain_backend=self._needs_plain_backend(),
        )

    def _without_roll_call(self, endpoint: Endpoint | None, timeout: float) -> None:
        self._prepare()
        if self._needs_plain_backend():
            self._use_plain_backend()
        self._make_room(hosts_store=False)
        export_topology(self.values, self._resolution)
        if self._placement.backend == "mpi":
            endpoint = None  # torch then opens no store
        settings = self._placement, self.device, self._kwargs
        TorchRendezvous(self.values, endpoint, timeout, self._make_group, settings).run()


def _await_all_connected(deadline: Deadline) -> None:
    """A rank that left at once would break the connections that others still set up."""
    if "cpu:gloo" not in dist.get_backend_config():
        return
    work: Any = dist.all_reduce(torch.zeros(1, device="cpu"), async_op=True)
    while not work.is_completed():
        if deadline.left() <= 0:
            raise Overdue
        time.sleep(min(0.0005 + deadline.elapsed() / 100, 0.05))
    work.wait()


def _private_store() -> dist.Store:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.TCPStore(LOOPBACK, 0, 1, True, use_libuv=False)  # Windows
