"""`init()`: from the registry to a session."""

from __future__ import annotations

from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from mlenv.core.fields import LOCAL_RANK, RANK, WORLD_SIZE, is_digits
from mlenv.core.log import debug
from mlenv.core.values import Values
from mlenv.errors import ConfigError, call_site
from mlenv.registry.checks import (
    check_complete,
    check_group,
    check_launcher,
    check_ranges,
    checked_values,
    sound_values,
)
from mlenv.registry.children import is_child_of_rank
from mlenv.registry.current import current
from mlenv.registry.declared import check_declared
from mlenv.registry.exports import export_dotenv, export_topology
from mlenv.registry.misspellings import misspelt_names
from mlenv.registry.resolution import Resolution
from mlenv.registry.state import state, usable_group
from mlenv.registry.warnings import about_being_alone, about_dotenv
from mlenv.runtime import device as devices
from mlenv.runtime import hooks, torch, watching
from mlenv.runtime import options as checked
from mlenv.runtime.options import Options
from mlenv.runtime.session import Context, Session, new_context, open_session

if TYPE_CHECKING:
    from mlenv.rendezvous.roll_call import RollCall
    from mlenv.runtime.creation import Creation


def init(
    backend: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
    rendezvous_timeout: float | timedelta | None = None,
    require_distributed: bool = False,
    stall_warning: float | timedelta | None = None,
    stall_limit: float | timedelta | None = None,
    progress_limit: float | timedelta | None = None,
    **kwargs: Any,
) -> Context:
    """Choose the device, meet the other ranks, and make the default process group.

    It works under any launcher, and in a lone process. If there is a default group already, it
    adopts that. A later call returns the same context, and may change the three limits.

    Each time is in seconds, or a `timedelta`. One that is left out comes from its variable, such
    as `MLENV_STALL_LIMIT`. For the last three, 0 means never.

    Args:
        backend: As for torch. By default the device's own, such as `nccl`, or `gloo` on the CPU.
        device: This rank's. By default the GPU of its local rank, or the CPU if there is none.
        timeout: How long a collective may take. By default, as long as torch allows.
        rendezvous_timeout: How long the ranks may take to meet. By default, 600 s.
        require_distributed: Refuse to run in a process that is alone.
        stall_warning: Name the rank that holds up the job once another has waited this long for
            communication. By default, 120 s.
        stall_limit: After so long a wait, also end every rank with status 124.
        progress_limit: Once no rank has begun a collective, or passed a new step to
            `should_stop()`, for this long, report where all are and end them with status 124.
        **kwargs: Go to `torch.distributed.init_process_group`.

    Returns:
        The topology, with the device and the backend. As a context manager, it calls `shutdown()`
        at the end of its block.

    Raises:
        ConfigError: An argument or variable is malformed, or at odds with another.
        NotSetError: There are several ranks, and nothing says which this is, or where they meet.
        RendezvousError: The ranks have not all met in time, or differ in what must be the same.

    Example:
        with env.init(stall_limit=300) as ctx:
            model = DistributedDataParallel(model.to(ctx.device))
    """
    options = Options(
        backend=backend,
        device=kwargs.get("device_id") if device is None else device,
        timeout=checked.seconds("timeout", timeout),
        rendezvous_timeout=checked.seconds("rendezvous_timeout", rendezvous_timeout),
        stall_warning=checked.seconds_or_never("stall_warning", stall_warning),
        stall_limit=checked.seconds_or_never("stall_limit", stall_limit),
        progress_limit=checked.seconds_or_never("progress_limit", progress_limit),
        for_torch=checked.for_torch(kwargs),
    )
    options.limits()  # a malformed variable is refused before the ranks meet
    checked.watch_enabled()
    state.close_dead_session()
    resolution, values = _settle(require_distributed)
    has_others_to_meet = usable_group() is None and not resolution.is_alone()
    check_declared(is_before_roll_call=has_others_to_meet)
    if session := open_session():
        _init_again(session, options)
    else:
        with ExitStack() as on_failure:
            on_failure.callback(state.take_back_exports)
            export_dotenv(is_before_roll_call=has_others_to_meet)
            hooks.before_init.run()
            if usable_group() is None:
                session = _create(resolution, values, options)
            else:
                session = _adopt(resolution, values, options)
            on_failure.pop_all()
        state.session = session
        if has_others_to_meet:
            _after_roll_call(session)
    return session.context


def _after_roll_call(session: Session) -> None:
    """Go on with the keys of `.env` that refer to what the roll call has counted."""
    try:
        check_declared(is_before_roll_call=False)
        export_dotenv(is_before_roll_call=False)
    except ConfigError as error:
        session.close(error)
        raise


def _init_again(session: Session, options: Options) -> None:
    _refuse_change(session.context, options.backend, options.device, session.site)
    session.note_later_init()
    if session.job:
        session.job.limits = options.limits(session.job.limits)
    else:
        session.job = watching.start(session.context, options, is_own_group=session.owns_group)
    if options.timeout not in (None, session.timeout) and session.world_size > 1:
        state.warn_once(
            f"init(timeout=...) has no effect on the group that stands since {session.site}. "
            "Pass it where the group is made, or use stall_limit."
        )


def _settle(require_distributed: bool) -> tuple[Resolution, Values]:
    """Return this process's fields, checked, and warn of what is odd about them."""
    now = current()
    for message in misspelt_names(now):  # first, since one may cause an error below
        state.warn_once(message)
    for message in about_dotenv(now):
        state.warn_once(message)
    resolution = now.resolution
    check_launcher(resolution)
    if usable_group() is None:
        values = checked_values(resolution)
        check_complete(values, resolution)
    else:  # a group that works needs no more than its own numbers
        check_group(resolution, f"init() at {call_site()}")
        values = sound_values(resolution)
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


def _refuse_fake(backend: str | None) -> None:
    """The other ranks of a dry run do not exist, so they would never come to the roll call."""
    if "fake" in devices.parse_backends(str(backend)).values():
        raise ConfigError(
            f"backend={backend!r} (from {call_site()}) has no other ranks to meet. For a dry run, "
            "make the fake group with init_process_group() first; init() adopts that."
        )


def _refuse_change(context: Context, backend: str | None, device: object, site: str) -> None:
    """Raise if a later `init()` asks for another backend or device than the group has."""
    in_use = {"": context.backend, **devices.backends_of()}  # by the kind of device
    asked = {} if backend is None else devices.parse_backends(str(backend))
    if any(name != in_use.get(kind or "") for kind, name in asked.items()):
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
    """Begin a session on the default group that somebody else has made."""
    debug("init() adopts the default group")
    hooks.before_private_group.run()
    local_rank = values[LOCAL_RANK].get() if LOCAL_RANK in values else None
    device, backends = devices.of_existing_group(local_rank)
    if options.device is not None:
        asked = devices.to_device(options.device)
        if not _matches(asked, device):
            device = asked
    name = backends.get(device.type) or next(iter(backends.values()))
    context = new_context(values, resolution.launcher_name(), device, name)
    _refuse_change(context, options.backend, None, "init_process_group")
    export_topology(values, resolution)
    job = watching.start(context, options, is_own_group=False)
    return Session(context, timeout=options.timeout, job=job)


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
    """Make the default group. Only several ranks load `rendezvous`, and only here."""
    _refuse_in_child(values)
    timeout = options.rendezvous_timeout or checked.rendezvous_seconds()
    takes_roll = checked.roll_call_enabled()
    for message in about_being_alone(resolution):
        state.warn_once(message)
    endpoint = None
    if resolution.is_alone():
        check_ranges(values)
    else:
        _refuse_fake(options.backend)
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

    with watching.reserved(creation.options):
        roll_call = join(creation, endpoint, timeout, takes_roll=takes_roll)
        return _new_session(creation, roll_call)


def _new_session(creation: Creation, roll_call: RollCall | None) -> Session:
    """Return the owner of the group that has just been made."""
    from mlenv.runtime.teardown import Teardown

    options = creation.options
    backend = creation.choice.backend
    launcher = creation.resolution.launcher_name()
    context = new_context(creation.values, launcher, creation.device, backend)
    links = roll_call.links if roll_call else None
    job = watching.start(context, options, links=links, is_own_group=True)
    teardown = Teardown(
        has_peers=creation.size > 1,
        nccl_device=creation.device if backend == "nccl" else None,
        timeout=options.timeout or checked.TORCHS_TIMEOUT,
        may_others_work=job.monitor.may_others_work if job else lambda: True,
    )
    return Session(
        context, timeout=options.timeout, roll_call=roll_call, teardown=teardown, job=job
    )
