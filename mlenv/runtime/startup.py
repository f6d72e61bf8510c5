"""`init()`: from the registry to a session."""

from __future__ import annotations

import math
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from mlenv.core.fields import JOB_ID, LOCAL_RANK, RANK, WORLD_SIZE, is_digits
from mlenv.core.values import Values
from mlenv.errors import ConfigError, call_site
from mlenv.registry.checks import check_complete, check_group, check_launcher, check_ranges
from mlenv.registry.children import is_child_of_rank
from mlenv.registry.current import current
from mlenv.registry.exports import export_dotenv, export_topology
from mlenv.registry.misspellings import misspelt_names
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import state, usable_group
from mlenv.registry.topology import current_values
from mlenv.registry.warnings import about_being_alone, about_dotenv
from mlenv.runtime import device as devices
from mlenv.runtime import hooks, torch
from mlenv.runtime import options as checked
from mlenv.runtime.options import Options
from mlenv.runtime.session import Context, Session, new_context, open_session

if TYPE_CHECKING:
    from mlenv.job.monitor import Monitor
    from mlenv.rendezvous.roll_call import RollCall
    from mlenv.runtime.creation import Creation

NEEDS_LINKS = "it needs a roll call, and a connection from every rank to the master's other ports"


def init(
    backend: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
    rendezvous_timeout: float | timedelta | None = None,
    require_distributed: bool = False,
    stall_warning: float | timedelta | None = None,
    stall_limit: float | timedelta | None = None,
    **kwargs: Any,
) -> Context:
    """Choose the device, meet the other ranks and make the default process group.

    `timeout` bounds collectives and `rendezvous_timeout` the meeting. A wait for communication that
    has lasted `stall_warning` is reported, and one that has lasted `stall_limit` ends the job.
    `kwargs` go to `torch.distributed.init_process_group`.
    """
    options = Options(
        backend=backend,
        device=kwargs.get("device_id") if device is None else device,
        timeout=checked.seconds("timeout", timeout),
        rendezvous_timeout=checked.seconds("rendezvous_timeout", rendezvous_timeout),
        stall_warning=checked.seconds_or_never("stall_warning", stall_warning),
        stall_limit=checked.seconds_or_never("stall_limit", stall_limit),
        for_torch=checked.for_torch(kwargs),
    )
    stall_limit = options.stall_times().limit
    state.close_dead_session()
    resolution, values = _settle(require_distributed)
    if session := open_session():
        _init_again(session, options)
    else:
        with ExitStack() as on_failure:
            on_failure.callback(state.take_back_exports)
            export_dotenv()
            hooks.before_init.run()
            session = (_create if usable_group() is None else _adopt)(resolution, values, options)
            on_failure.pop_all()
        state.session = session
        export_dotenv()  # the keys that refer to what the roll call has counted
    if stall_limit < math.inf and session.world_size > 1 and not session.linked_monitor:
        state.warn_once(f"the stall limit has no effect: {NEEDS_LINKS}.")
    return session.context


def _init_again(session: Session, options: Options) -> None:
    _refuse_change(session.context, options.backend, options.device, session.site)
    session.note_later_init()
    if session.monitor:
        session.monitor.watch.times = options.stall_times(session.monitor.watch.times)
    if options.timeout not in (None, session.timeout) and session.world_size > 1:
        state.warn_once(
            f"init(timeout=...) has no effect on the group that stands since {session.site}. "
            "Pass it where the group is made, or use stall_limit."
        )


def _settle(require_distributed: bool) -> tuple[Resolution, Values]:
    for message in misspelt_names(current()):  # first, since one may cause an error below
        state.warn_once(message)
    for message in about_dotenv(current().resolution):
        state.warn_once(message)
    check_launcher(current().resolution)
    resolution, values = current_values()
    if usable_group() is not None:
        check_group(resolution, f"init() at {call_site()}")
    check_complete(values, resolution)
    if require_distributed and resolution.is_alone():
        raise ConfigError(
            f"init(require_distributed=True) at {call_site()}, but this process is alone: "
            f"{values[WORLD_SIZE]}, and {resolution.launcher()[1]}. "
            "Start several ranks with mlenv run, torchrun, srun or mpirun."
        )
    return resolution, values


def _refuse_in_child(values: Values) -> None:
    """A rank's child inherits its topology, and would join as that rank a second time."""
    if is_child_of_rank():
        raise ConfigError(
            f"init() at {call_site()} runs in a child of a process that is already rank "
            f"{values[RANK].get()}, such as a DataLoader worker. The getters work here without "
            "init(). For a job of its own, give the child a new topology with set_dist()."
        )


def _refuse_change(context: Context, backend: str | None, device: object, site: str) -> None:
    in_use = devices.backends_of()
    asked = {} if backend is None else devices.parse_backends(str(backend))
    if any(name != (in_use.get(kind) if kind else context.backend) for kind, name in asked.items()):
        problem = f"backend={backend!r}, but the group uses {context.backend}"
    elif device is not None and not _matches(devices.to_device(device), context.device):
        problem = f"device={device!r}, but this rank uses {context.device}"
    else:
        return
    raise ConfigError(
        f"init() at {call_site()} asks for {problem} (from {site}). "
        "Leave the argument out, or shut that group down first."
    )


def _matches(wanted: torch.device, actual: torch.device) -> bool:
    return wanted.type == actual.type and wanted.index in (None, actual.index or 0)


def _adopt(resolution: Resolution, values: Values, options: Options) -> Session:
    hooks.before_private_group.run()
    device, backends = devices.of_existing_group(resolution.get(LOCAL_RANK))
    if options.device is not None and not _matches(
        asked := devices.to_device(options.device), device
    ):
        device = asked
    name = backends.get(device.type) or next(iter(backends.values()))
    context = new_context(values, resolution.launcher()[0], device, name)
    _refuse_change(context, options.backend, None, "init_process_group")
    export_topology(values, resolution)
    return Session(context, timeout=options.timeout)


def _warn_of_idle_gpus(resolution: Resolution, choice: devices.DeviceChoice) -> None:
    platform = resolution.supplier(RANK)
    if platform is None or not platform.per_node:
        return
    stated = platform.gpus or ""
    count = int(stated) if is_digits(stated) else choice.visible()
    if count > 1:
        state.warn_once(
            f"{platform.launcher.name} starts one process on each node, so {count - 1} of "
            f"this node's {count} GPUs stay idle. Start the script with `mlenv run` to use them."
        )


def _create(resolution: Resolution, values: Values, options: Options) -> Session:
    _refuse_in_child(values)
    timeout = options.rendezvous_timeout or checked.rendezvous_seconds()
    takes_roll = checked.roll_call_enabled()
    for message in about_being_alone(resolution):
        state.warn_once(message)
    endpoint = None
    if resolution.is_alone():
        check_ranges(values)
    else:
        from mlenv.rendezvous.endpoint import find_endpoint

        values, endpoint = find_endpoint(resolution, values, timeout)

    from mlenv.runtime.creation import Creation  # which loads torch

    choice = devices.choose(options.backend, options.device)
    _warn_of_idle_gpus(resolution, choice)
    creation = Creation(resolution, values, choice, options)
    if creation.size == 1:
        creation.make_alone()
        return _new_session(creation, None)

    from mlenv.rendezvous.joining import join

    return _new_session(creation, join(creation, endpoint, timeout, takes_roll=takes_roll))


def _new_session(creation: Creation, roll_call: RollCall | None) -> Session:
    """Return the owner of the group that has just been made."""
    from mlenv.runtime.teardown import Teardown

    options = creation.options
    backend = creation.choice.backend
    launcher = creation.resolution.launcher()[0]
    context = new_context(creation.values, launcher, creation.device, backend)
    monitor = _watch(creation, context, roll_call) if roll_call else None
    teardown = Teardown(
        has_peers=creation.size > 1,
        nccl_device=creation.device if backend == "nccl" else None,
        timeout=options.timeout or checked.TORCHS_TIMEOUT,
        may_others_work=monitor.may_others_work if monitor else lambda: True,
    )
    return Session(
        context, timeout=options.timeout, roll_call=roll_call, teardown=teardown, monitor=monitor
    )


def _watch(creation: Creation, context: Context, roll_call: RollCall) -> Monitor:
    """Start the running job. This is the one place that loads it."""
    from mlenv.job.monitor import Monitor
    from mlenv.job.watch import Watched

    options = creation.options
    job = creation.resolution.get(JOB_ID) or ""
    local_rank = context.local_rank or 0
    watched = Watched(context.world_size, local_rank, context.device, context.backend, job)
    timeout = options.timeout or checked.TORCHS_TIMEOUT
    return Monitor(watched, roll_call.links, options.stall_times(), timeout)
