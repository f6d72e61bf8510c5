"""Makes the default group: alone, after a roll call, or through torch's own rendezvous."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mlenv.errors import ConfigError, RendezvousError
from mlenv.fields import INIT_METHOD, LOCAL, LOCAL_RANK, NODE, RANK, WORLD_SIZE
from mlenv.group import device as devices
from mlenv.group.teardown import destroy_group
from mlenv.parsers import LOOPBACK
from mlenv.registry.checks import check_ranges
from mlenv.registry.exports import export_topology
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import state
from mlenv.registry.torch_group import default_group
from mlenv.rendezvous import network
from mlenv.rendezvous.echoes import is_broken_connection
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, Readiness
from mlenv.rendezvous.roll_call import RollCall
from mlenv.rendezvous.waiting import Deadline, Overdue, wait_for
from mlenv.values import Values, known


class Creation:
    device: torch.device

    def __init__(
        self,
        resolution: Resolution,
        values: Values,
        placement: devices.Placement,
        kwargs: dict[str, Any],
        resources: ExitStack,
    ) -> None:
        self.values = values
        self._resources = resources
        self._resolution = resolution
        self._placement = placement
        self._kwargs: dict[str, Any] = kwargs | {
            "rank": values[RANK].get(),
            "world_size": values[WORLD_SIZE].get(),
        }

    def run(self, endpoint: Endpoint | None, timeout: float, *, roll_call: bool) -> None:
        if default_group() is not None:
            dist.group.WORLD = None  # a copy left by fork; destroying it could harm the parent
        if self._kwargs["world_size"] == 1:
            self._select_device()
            self._make_group(store=_private_store())
        elif endpoint is not None and roll_call:
            self._after_roll_call(endpoint, timeout)
        else:
            self._select_device()
            url = endpoint.url if endpoint else self.values[INIT_METHOD].get()
            where = endpoint or self.values[INIT_METHOD]
            advice = "Check that every rank has started and has the same settings"
            self._join(timeout, f"the other ranks at {where}", advice, init_method=url)

    def _choose_device(self) -> None:
        self.device = self._placement.device(self.values, self._resolution.launcher_in_use())

    def _select_device(self) -> None:
        self._choose_device()
        devices.select(self.device)

    def _make_group(self, **rendezvous: Any) -> None:
        dist.init_process_group(self._placement.torch_backend, **rendezvous, **self._kwargs)

    def _after_roll_call(self, endpoint: Endpoint, timeout: float) -> None:
        if LOCAL_RANK in self.values:
            self._choose_device()  # too few GPUs need not wait for the others
        call = RollCall(self._resolution, self.values, endpoint, timeout)
        self._resources.callback(call.close)
        admission = call.check_in()
        self._fill_in(admission)
        try:
            self._select_device()
            self._choose_interface(admission, call.address)
        except Exception as error:
            call.withdraw(str(error))
            raise
        backend = self._placement.backend
        gpu = "" if backend == "gloo" else devices.physical_id(self.device)
        store = call.confirm(Readiness(self._kwargs["rank"], backend, str(self.device), gpu, ""))
        store.set_timeout(self._kwargs.get("timeout", timedelta(minutes=30)))
        advice = (
            "Every rank reached the master, so one has died since, or ranks cannot reach each "
            "other. Open the ports between the nodes, or name their network in "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
        )
        self._join(timeout, f"{backend} to connect the ranks", advice, store=store)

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

    def _choose_interface(self, admission: Admission, own_address: str) -> None:
        """Gloo listens where the host's name points, which on stock Debian is loopback."""
        if not admission.peer or os.environ.get("GLOO_SOCKET_IFNAME"):
            return
        if not network.hostname_is_reachable():
            interface = network.interface_towards(admission.peer, own_address)
            if interface:
                state.export({"GLOO_SOCKET_IFNAME": (interface, "the route to the master")})

    def _join(self, timeout: float, awaited: str, advice: str, **rendezvous: Any) -> None:
        export_topology(self.values, self._resolution)
        abandoned = threading.Event()

        def join() -> None:
            devices.select(self.device)  # each thread has a current device of its own
            self._make_group(**rendezvous)
            if "store" in rendezvous and "cpu:gloo" in dist.get_backend_config():
                # A rank that left at once would break the connections that others still set up.
                dist.all_reduce(torch.zeros(1, device="cpu"))
            if abandoned.is_set():
                dist.destroy_process_group()

        who = f"rank {self._kwargs['rank']}"
        check = "interface" if "store" in rendezvous else "roll call"
        try:
            wait_for(join, Deadline(timeout), lambda: f"{who} is waiting for {awaited}")
        except Overdue:
            abandoned.set()
            message = f"Gave up after {timeout:g} s: {who} was waiting for {awaited}. {advice}."
            raise RendezvousError(message, check=check) from None
        except RuntimeError as error:
            if default_group() is not None:
                destroy_group(failed=True)
            message = f"torch failed while {who} was waiting for {awaited}: {error}\n{advice}."
            raise RendezvousError(
                message, check=check, is_echo=is_broken_connection(error)
            ) from error
        except BaseException:
            abandoned.set()
            raise


def _private_store() -> dist.Store:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.TCPStore(LOOPBACK, 0, 1, True, use_libuv=False)  # Windows
