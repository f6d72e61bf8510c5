"""Makes the default group of several ranks: after a roll call, or through torch's own rendezvous.

This is the seam between `init()` and the rest of this package.
"""

from __future__ import annotations

import contextlib
import sys

import torch
import torch.distributed as dist

from mlenv.core.fields import LOCAL_RANK, LOCAL_WORLD_SIZE, NODE_RANK, NUM_NODES, Field
from mlenv.core.log import debug
from mlenv.core.values import Values, known
from mlenv.core.waiting import Deadline, Overdue, poll, wait_for
from mlenv.core.wording import name_ranks
from mlenv.errors import ConfigError, call_site
from mlenv.registry.checks import check_ranges
from mlenv.registry.exports import export_topology
from mlenv.registry.state import state
from mlenv.registry.writes import Write
from mlenv.rendezvous import network
from mlenv.rendezvous.deadline import MeetingDeadline, explaining_a_call_off
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.group_call import GroupCall, abandon_suspended, explained
from mlenv.rendezvous.protocol import Admission, Readiness
from mlenv.rendezvous.roll_call import RollCall
from mlenv.rendezvous.settings import gloo_connects_lazily, gloo_interface_count, shared_settings
from mlenv.rendezvous.torch_rendezvous import TorchRendezvous
from mlenv.runtime import device as devices
from mlenv.runtime import flight_recorder
from mlenv.runtime.creation import Creation
from mlenv.runtime.interfaces import GLOO


def join(
    creation: Creation, endpoint: Endpoint | None, timeout: float, *, takes_roll: bool
) -> RollCall | None:
    """Meet the other ranks, and make the group. Return the roll call, if there was one."""
    creation.choice.check_serves_several_ranks()
    _refuse_gevent()
    creation.clear_earlier_groups()
    if endpoint and takes_roll:
        abandon_suspended()
        with explaining_a_call_off():
            return _after_roll_call(creation, endpoint, timeout)
    creation.select_device(is_compared=False)
    with explaining_a_call_off():
        _without_roll_call(creation, endpoint, timeout)
    creation.take_groups_numbers()
    return None


def _without_roll_call(creation: Creation, endpoint: Endpoint | None, timeout: float) -> None:
    debug("rank %d meets the others without a roll call", creation.rank)
    _make_room(creation, hosts_store=False)
    export_topology(creation.values, creation.resolution)
    if creation.choice.backend == "mpi":
        endpoint = None  # torch then opens no store
    options = creation.options
    settings = (creation.choice, creation.device, options.timeout, options.for_torch)
    TorchRendezvous(creation.values, endpoint, timeout, creation.make_group, settings).run()


def _after_roll_call(creation: Creation, endpoint: Endpoint, timeout: float) -> RollCall:
    debug("rank %d of %d goes to the roll call", creation.rank, creation.size)
    choice = creation.choice
    if LOCAL_RANK in creation.values:
        choice.device(creation.values, creation.launcher)  # too few GPUs need no waiting
    call = RollCall(
        creation.resolution,
        creation.values,
        endpoint,
        timeout,
        uses_gloo="gloo" in choice.backends,
        gpus=choice.bound_gpus(creation.launcher),
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(call.close, keep_links=False)
        _take_part(creation, call)
        export_topology(creation.values, creation.resolution)
        _turn_recorder_on()
        _connect(creation, call, MeetingDeadline(timeout))
        on_failure.pop_all()
    return call


def _take_part(creation: Creation, call: RollCall) -> None:
    has_room = _make_room(creation, hosts_store=call.hosts_store())
    admission = call.check_in()
    debug(
        "rank %d is admitted as local rank %d of %d, on node %d of %d",
        creation.rank,
        admission.local_rank,
        admission.local_world_size,
        admission.node_rank,
        admission.num_nodes,
    )
    try:
        _fill_in(creation, admission)
        creation.select_device(admission.place_on_gpus, is_compared=True)
        readiness = _readiness(creation)
    except Exception as error:
        call.withdraw(error)
        raise
    local_rank = creation.values.get(LOCAL_RANK)
    is_local_master = local_rank is not None and local_rank.get() == 0
    go = call.confirm(readiness, is_local_master=is_local_master, has_room_for_links=has_room)
    if interface := call.interface_for_gloo(go):
        debug("rank %d has gloo use the interface %s", creation.rank, interface)
        state.export({GLOO: Write(interface, "the route to the master")})


def _make_room(creation: Creation, *, hosts_store: bool) -> bool:
    """Raise the limit on open files, and tell whether there is also room for the links.

    The store has a connection to each rank, and so has gloo on each of its interfaces.
    """
    for_each_rank = 1 if hosts_store else 0
    if "gloo" in creation.choice.backends and not gloo_connects_lazily():
        for_each_rank += gloo_interface_count()
    return network.make_room(for_each_rank * creation.size, creation.size)


def _fill_in(creation: Creation, admission: Admission) -> None:
    """Add the roll call's numbers to the topology, where nothing else supplies them.

    They may be at odds with a launcher whose nodes are not the hosts, as with a container for each
    rank. Then they are left out, unless there would be no local rank.
    """
    local = {LOCAL_RANK: admission.local_rank, LOCAL_WORLD_SIZE: admission.local_world_size}
    try:
        _add_counted(creation, local)
    except ConfigError:
        if LOCAL_RANK not in creation.values:
            raise
    with contextlib.suppress(ConfigError):
        _add_counted(creation, {NODE_RANK: admission.node_rank, NUM_NODES: admission.num_nodes})


def _add_counted(creation: Creation, numbers: dict[Field[int], int]) -> None:
    """Add an index and its count, or raise `ConfigError` if they do not fit what is known."""
    counted = [known(field, number, "the roll call") for field, number in numbers.items()]
    merged = Values(*counted, *creation.values.only(list(numbers)))
    check_ranges(merged)
    creation.values = Values(*creation.values, *merged)


def _readiness(creation: Creation) -> Readiness:
    choice = creation.choice
    return Readiness(
        creation.rank,
        choice.backend,
        str(creation.device),
        gpu=choice.unshared_gpu(creation.device, creation.launcher),
        settings=shared_settings(choice.backends, creation.size),
    )


def _connect(creation: Creation, call: RollCall, deadline: Deadline) -> None:
    """Make the group and the links. The all-reduce that tries the first also settles the second."""
    backend = creation.choice.backend
    awaited = f"{backend} to connect {name_ranks(range(creation.size))}"
    advice = (
        "Every rank reached the master, so one has died since, or ranks cannot reach each "
        "other. Open the ports between the nodes, or name their network in "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
    )
    group_call = GroupCall(
        lambda: creation.make_group(call.store_for_torch()), call.connections.cut
    )
    with explained(creation.rank, deadline, awaited, advice, "interface") as describe:
        try:
            group_call.wait(deadline, describe)
            wait_for(call.link, deadline, describe, interrupt=call.links.cancel)
            missing: list[float] = [*call.links.missing()]
            if "cpu:gloo" in dist.get_backend_config():
                missing = _sum_by_gloo(missing, deadline)
            if backend != "gloo":
                device = creation.device
                missing = wait_for(lambda: _sum_on(device, missing), deadline, describe)
            call.links.settle(missing)
        except BaseException:
            group_call.abandon()
            raise
    debug("rank %d has passed the first all-reduce", creation.rank)


def _sum_by_gloo(numbers: list[float], deadline: Deadline) -> list[float]:
    """Without this, a rank that left at once would break connections that others still set up."""
    total = torch.tensor(numbers, dtype=torch.float32, device="cpu")
    work = dist.all_reduce(total, async_op=True)
    if not poll(work.is_completed, deadline.left()):
        raise Overdue
    work.wait()
    return total.tolist()


def _sum_on(device: torch.device, numbers: list[float]) -> list[float]:
    """NCCL connects only in its first collective, and blocks there even if that is async."""
    devices.select(device)
    total = torch.tensor(numbers, dtype=torch.float32, device=device)
    dist.all_reduce(total)
    return [each.item() for each in total]


def _refuse_gevent() -> None:
    """Several ranks need real threads and sockets, beside torch's calls that block."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ("threading", "socket", "select"))):
        raise ConfigError(
            f"init() at {call_site()} cannot run under gevent's monkey patch, since it needs real "
            "threads. Call torch.distributed.init_process_group() first; init() adopts that group."
        )


def _turn_recorder_on() -> None:
    variables = flight_recorder.variables_to_set(torch.__version__)
    if variables:
        state.export({name: Write(text, "init()") for name, text in variables.items()})
