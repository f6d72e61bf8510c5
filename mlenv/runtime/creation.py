"""Makes the default group: alone, after a roll call, or through torch's own rendezvous."""

from __future__ import annotations

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mlenv.core.fields import JOB_ID, LOCAL, LOCAL_RANK, NODE, RANK, WORLD_SIZE
from mlenv.core.values import Values, known
from mlenv.core.waiting import Deadline, Overdue, poll, wait_for
from mlenv.core.wording import name_ranks
from mlenv.errors import ConfigError, call_site
from mlenv.job.monitor import Monitor
from mlenv.job.watch import Watched
from mlenv.registry.current import current
from mlenv.registry.exports import export_topology
from mlenv.registry.resolution import Resolution, check_ranges
from mlenv.registry.state import state
from mlenv.registry.torch_bridge import default_group
from mlenv.rendezvous import hosting, network
from mlenv.rendezvous.deadline import MeetingDeadline, explaining_a_call_off
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.protocol import Admission, Readiness
from mlenv.rendezvous.roll_call import RollCall
from mlenv.rendezvous.settings import gloo_connects_lazily, gloo_interface_count, shared_settings
from mlenv.runtime import device as devices
from mlenv.runtime import torch_private
from mlenv.runtime.attempt import Attempt, TorchRendezvous, explained, take_suspended
from mlenv.runtime.options import TORCHS_TIMEOUT, Options
from mlenv.runtime.session import Session, new_context
from mlenv.runtime.teardown import Teardown, free_earlier_groups


class Creation:
    _device: torch.device

    def __init__(
        self, resolution: Resolution, values: Values, choice: devices.DeviceChoice, options: Options
    ) -> None:
        self._values, self._choice, self._options = values, choice, options
        self._resolution, self._launcher = resolution, resolution.launcher_in_use()
        self._rank, self._size = values[RANK].get(), values[WORLD_SIZE].get()
        self._timeout = options.timeout

    def run(self, endpoint: Endpoint | None, timeout: float, *, roll_call: bool) -> Session:
        if self._size > 1:
            self._choice.check_serves_several_ranks()
            _refuse_gevent()
        if default_group() is not None:
            dist.group.WORLD = None  # a copy left by fork; destroying it could harm the parent
        free_earlier_groups()
        if endpoint and roll_call:
            take_suspended()
            with explaining_a_call_off():
                return self._after_roll_call(endpoint, timeout)
        self._prepare(is_compared=False)
        if self._size > 1:
            with explaining_a_call_off():
                self._without_roll_call(endpoint, timeout)
        else:
            take_suspended()
            torch_private.forget_failed_groups()
            self._make_group(hosting.private_store())
        self._take_groups_numbers()
        return self._session()

    def _take_groups_numbers(self) -> None:
        """Follow the group where it has numbered the ranks itself, as MPI's and XLA's do."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if (rank, size) == (self._rank, self._size):
            return
        self._rank, self._size = rank, size
        source = "the process group"
        numbers = known(RANK, rank, source), known(WORLD_SIZE, size, source)
        self._values = Values(*self._values, *numbers)
        export_topology(self._values, self._resolution)

    def _session(self, call: RollCall | None = None) -> Session:
        backend, monitor = self._choice.backend, None
        timeout = self._timeout or TORCHS_TIMEOUT
        context = new_context(self._values, self._resolution.launcher()[0], self._device, backend)
        if call:
            job = self._resolution.get(JOB_ID) or ""
            watched = Watched(self._size, context.local_rank or 0, self._device, backend, job)
            times = self._options.stall_times()
            monitor = Monitor(watched, call.links, times, timeout)
        teardown = Teardown(
            has_peers=self._size > 1,
            nccl_device=self._device if backend == "nccl" else None,
            timeout=timeout,
            may_others_work=monitor.may_others_work if monitor else lambda: True,
        )
        return Session(
            context, timeout=self._timeout, roll_call=call, teardown=teardown, monitor=monitor
        )

    def _prepare(self, place_on_gpus: int = 0, *, is_compared: bool) -> None:
        self._device = self._choice.device(
            self._values, self._launcher, place_on_gpus, is_compared=is_compared
        )
        devices.select(self._device)
        backends, exports = self._choice.backends, current().inputs.assigned
        nccl = "nccl" in backends and self._size > 1
        network.check_named(gloo="gloo" in backends, nccl=nccl, exports=exports)

    def _make_room(self, *, hosts_store: bool) -> bool:
        """The store has a connection to each rank, and so has gloo on each of its interfaces."""
        connects_all = "gloo" in self._choice.backends and not gloo_connects_lazily()
        for_each_rank = hosts_store + (gloo_interface_count() if connects_all else 0)
        return network.make_room(for_each_rank * self._size, self._size)

    def _make_group(self, rendezvous: dist.Store | str) -> None:
        devices.select(self._device)  # each thread has a current device of its own
        if not isinstance(rendezvous, str):
            rendezvous.set_timeout(timedelta(seconds=self._timeout or TORCHS_TIMEOUT))
        arguments: dict[str, Any] = {
            "init_method" if isinstance(rendezvous, str) else "store": rendezvous,
            **self._options.for_torch,
        }
        if self._timeout:
            arguments["timeout"] = timedelta(seconds=self._timeout)
        if self._choice.needs_binding() and arguments.get("device_id") is None:
            arguments["device_id"] = self._device
        backend = self._choice.torch_backend
        dist.init_process_group(backend, rank=self._rank, world_size=self._size, **arguments)

    def _after_roll_call(self, endpoint: Endpoint, timeout: float) -> Session:
        if LOCAL_RANK in self._values:
            self._choice.device(self._values, self._launcher)  # too few GPUs need no waiting
        call = RollCall(
            self._resolution,
            self._values,
            endpoint,
            timeout,
            uses_gloo="gloo" in self._choice.backends,
            gpus=self._choice.bound_gpus(self._launcher),
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(call.close, keep_links=False)
            self._take_part(call)
            export_topology(self._values, self._resolution)
            _turn_recorder_on()
            self._connect(call, MeetingDeadline(timeout))
            session = self._session(call)
            on_failure.pop_all()
        return session

    def _take_part(self, call: RollCall) -> None:
        has_room = self._make_room(hosts_store=call.hosts_store())
        admission = call.check_in(has_room_for_links=has_room)
        try:
            self._fill_in(admission)
            self._prepare(admission.place_on_gpus, is_compared=True)
            readiness = self._readiness()
        except Exception as error:
            call.withdraw(error)
            raise
        local_rank = self._values.get(LOCAL_RANK)
        go = call.confirm(readiness, is_local_master=bool(local_rank and local_rank.get() == 0))
        if interface := call.interface_for_gloo(go):
            state.export({network.GLOO: (interface, "the route to the master")})

    def _connect(self, call: RollCall, deadline: Deadline) -> None:
        backend = self._choice.backend
        awaited = f"{backend} to connect {name_ranks(range(self._size))}"
        advice = (
            "Every rank reached the master, so one has died since, or ranks cannot reach each "
            "other. Open the ports between the nodes, or name their network in "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
        )
        attempt = Attempt(lambda: self._make_group(call.store_for_torch()), call.connections.cut)
        with explained(self._rank, deadline, awaited, advice, "interface") as describe:
            try:
                attempt.wait(deadline, describe)
                _await_gloo(deadline)
                if backend != "gloo":
                    wait_for(self._reduce_on_device, deadline, describe)
            except BaseException:
                attempt.abandon()
                raise

    def _reduce_on_device(self) -> None:
        """NCCL connects only in its first collective, and blocks there even if that is async."""
        devices.select(self._device)
        total = torch.zeros(1, device=self._device)
        dist.all_reduce(total)
        total.item()

    def _fill_in(self, admission: Admission) -> None:
        local = admission.local_rank, admission.local_world_size
        for pair, numbers in ((LOCAL, local), (NODE, (admission.node_rank, admission.num_nodes))):
            counted = [known(f, n, "the roll call") for f, n in zip(pair, numbers, strict=True)]
            merged = Values(*counted, *self._values.only(pair))
            try:
                check_ranges(merged)
            except ConfigError:
                # The launcher's nodes are not the hosts, as with a container for each rank.
                if LOCAL_RANK in pair and LOCAL_RANK not in self._values:
                    raise
            else:
                self._values = Values(*self._values, *merged)

    def _readiness(self) -> Readiness:
        return Readiness(
            self._rank,
            self._choice.backend,
            str(self._device),
            gpu=self._choice.unshared_gpu(self._device, self._launcher),
            problem="",
            settings=shared_settings(self._choice.backends, self._size),
        )

    def _without_roll_call(self, endpoint: Endpoint | None, timeout: float) -> None:
        self._make_room(hosts_store=False)
        export_topology(self._values, self._resolution)
        if self._choice.backend == "mpi":
            endpoint = None  # torch then opens no store
        settings = self._choice, self._device, self._timeout, self._options.for_torch
        TorchRendezvous(self._values, endpoint, timeout, self._make_group, settings).run()


def _refuse_gevent() -> None:
    """Several ranks need real threads and sockets, beside torch's calls that block."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ("threading", "socket", "select"))):
        raise ConfigError(
            f"init() at {call_site()} cannot run under gevent's monkey patch, since it needs real "
            "threads. Call torch.distributed.init_process_group() first; init() adopts that group."
        )


def _turn_recorder_on() -> None:
    """Later versions have it on. It gives the watch its details, and on a GPU its certainty."""
    if torch.__version__ < "2.11" and not any(
        map(os.environ.get, torch_private.RECORDER_VARIABLES)
    ):
        new, old = torch_private.RECORDER_VARIABLES  # torch warns of the old name once it has both
        state.export({new if torch.__version__ >= "2.8" else old: ("2000", "init()")})


def _await_gloo(deadline: Deadline) -> None:
    """A rank that left at once would break the connections that others still set up."""
    if "cpu:gloo" not in dist.get_backend_config():
        return
    work = dist.all_reduce(torch.zeros(1, device="cpu"), async_op=True)
    if not poll(work.is_completed, deadline.left()):
        raise Overdue
    work.wait()
