"""The functions that assign to the registry, for good or for one block."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import SupportsIndex

from mlenv.core import fields
from mlenv.core.fields import AnyField, Field, T
from mlenv.core.log import debug
from mlenv.core.secrets import HIDDEN
from mlenv.core.values import Value, Values, known
from mlenv.errors import AlreadySetError, ConfigError, call_site
from mlenv.registry.checks import check_ranges
from mlenv.registry.scopes import scope
from mlenv.registry.state import state
from mlenv.registry.writes import Write


def set_rank(rank: int, *, override: bool = False) -> None:
    """Assign `RANK`, for the getters and in `os.environ`, until `reset()`.

    Args:
        rank: this process's number in the job, from 0.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.

    Example:
        env.set_rank(task_index)
        env.set_world_size(task_count)
    """
    _set(Values(number(fields.RANK, rank)), override)


def set_local_rank(rank: int, *, override: bool = False) -> None:
    """Assign `LOCAL_RANK`, for the getters and in `os.environ`, until `reset()`.

    Args:
        rank: this process's number on its node, from 0.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(number(fields.LOCAL_RANK, rank)), override)


def set_world_size(world_size: int, *, override: bool = False) -> None:
    """Assign `WORLD_SIZE`, for the getters and in `os.environ`, until `reset()`.

    Args:
        world_size: the number of processes in the job.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(number(fields.WORLD_SIZE, world_size)), override)


def set_local_world_size(local_world_size: int, *, override: bool = False) -> None:
    """Assign `LOCAL_WORLD_SIZE`, for the getters and in `os.environ`, until `reset()`.

    Args:
        local_world_size: the number of processes on this node.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(number(fields.LOCAL_WORLD_SIZE, local_world_size)), override)


def set_master_addr(master_addr: str, *, override: bool = False) -> None:
    """Assign `MASTER_ADDR`, for the getters and in `os.environ`, until `reset()`.

    Args:
        master_addr: the host name or IP address at which the ranks meet, without a port.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(text(fields.MASTER_ADDR, master_addr)), override)


def set_master_port(port: int, *, override: bool = False) -> None:
    """Assign `MASTER_PORT`, for the getters and in `os.environ`, until `reset()`.

    Args:
        port: the port at which the ranks meet.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(number(fields.MASTER_PORT, port)), override)


def set_init_method(init_method: str, *, override: bool = False) -> None:
    """Assign `INIT_METHOD`, for the getters and in `os.environ`, until `reset()`.

    Args:
        init_method: torch's rendezvous URL: `env://`, `tcp://HOST:PORT` or `file:///PATH`.
        override: whether to replace an earlier assignment.

    Raises:
        AlreadySetError: it has been assigned before, and `override` is false.
        ConfigError: the value is not valid, or `init()` has been called and not shut down.
    """
    _set(Values(text(fields.INIT_METHOD, init_method)), override)


def set_dist(
    rank: int,
    local_rank: int | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    init_method: str = "env://",
    *,
    override: bool = False,
) -> None:
    """Say who this process is and where its job meets, as a launcher would.

    The fields are checked together, and then all are assigned or none. They beat the launcher's
    variables and `.env`, and go into `os.environ` until `reset()`. An optional field that is None
    is left alone. `init_method` is always assigned, so `is_distributed()` is true afterwards, even
    in a world of one.

    Args:
        rank: this process's number in the job, from 0.
        local_rank: its number on its node. `init()` can count that.
        world_size: the number of processes in the job. It is required, and has a default only so
            that `local_rank`, before it, can have one.
        local_world_size: the number of processes on this node. `init()` can count that too.
        master_addr: the host at which the ranks meet.
        master_port: the port there.
        init_method: torch's rendezvous URL. `env://` means that host and port.
        override: whether to replace earlier assignments.

    Raises:
        AlreadySetError: a field has been assigned before, and `override` is false.
        ConfigError: a value is not valid or at odds with another, or `init()` has been called and
            not shut down.

    Example:
        def worker(rank, port):
            env.set_dist(rank, world_size=4, master_addr="127.0.0.1", master_port=port)
            with env.init():
                train()
    """
    required = Values(
        number(fields.RANK, rank),
        number(fields.WORLD_SIZE, world_size),
        text(fields.INIT_METHOD, init_method),
    )
    optional = _given(
        {
            fields.LOCAL_RANK: local_rank,
            fields.LOCAL_WORLD_SIZE: local_world_size,
            fields.MASTER_PORT: master_port,
            fields.MASTER_ADDR: master_addr,
        }
    )
    _set(Values(*required, *optional), override)


@contextlib.contextmanager
def scoped(
    *,
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    init_method: str | None = None,
) -> Iterator[None]:
    """Assign fields for one block, over any earlier assignment, then put everything back.

    That also undoes the setters and `load_dotenv()` inside the block. The values are the whole
    process's, so other threads see them too.

    Args:
        rank, local_rank, world_size, local_world_size, master_addr, master_port, init_method: as
            for `set_dist()`, but each may be left out.

    Raises:
        ConfigError: a value is not valid or at odds with another, or `init()` has been called and
            not shut down.

    Example:
        with env.scoped(rank=1, world_size=2):
            assert not env.is_master()
    """
    values = _given(
        {
            fields.RANK: rank,
            fields.LOCAL_RANK: local_rank,
            fields.WORLD_SIZE: world_size,
            fields.LOCAL_WORLD_SIZE: local_world_size,
            fields.MASTER_ADDR: master_addr,
            fields.MASTER_PORT: master_port,
            fields.INIT_METHOD: init_method,
        }
    )
    check_ranges(values)
    with contextlib.ExitStack() as stack:
        with before_init("scoped()"):
            stack.enter_context(scope([value.variable for value in values], restores_all=True))
            assign(values, override=True)
        log_assigned(values)
        yield


def number(field: Field[int], given: object, site: str | None = None) -> Value[int]:
    """Check an argument that gives a number."""
    site = site or call_site()
    is_bool = isinstance(given, bool) or "bool" in str(getattr(given, "dtype", ""))
    if isinstance(given, SupportsIndex) and not is_bool:
        with contextlib.suppress(TypeError):  # an array or a tensor that is not one integer
            return _parsed(field, str(operator.index(given)), site)
    raise _wrong_type(field, given, site, "an int")


def text(field: Field[str], given: object, site: str | None = None) -> Value[str]:
    """Check an argument that gives text."""
    site = site or call_site()
    if isinstance(given, str):
        return _parsed(field, given.strip(), site)
    raise _wrong_type(field, given, site, "a str")


def _parsed(field: Field[T], given: str, site: str) -> Value[T]:
    """Parse an argument now, so that a bad one raises at the call that has passed it."""
    parsed = Value(field, field.variable, given, site).get()
    return known(field, parsed, site)


def _wrong_type(field: Field[T], given: object, site: str, wanted: str) -> ConfigError:
    problem = "is missing" if given is None else f"is a {type(given).__name__}"
    return ConfigError(f"{field.variable}={given!r} (from {site}) {problem}. Pass {wanted}.")


def _given(arguments: Mapping[AnyField, object]) -> Values:
    """Check the arguments that are not None."""
    values: list[Value[int] | Value[str]] = []
    for field, given in arguments.items():
        if given is None:
            continue
        check = number if field.parse in fields.NUMBER_PARSERS else text
        values.append(check(field, given))
    return Values(*values)


@contextlib.contextmanager
def before_init(action: str) -> Iterator[None]:
    """Hold the state's lock for a change that would contradict a process group of `init()`."""
    state.close_dead_session()
    with state.lock:
        if state.session is not None:
            raise ConfigError(
                f"{action} at {call_site()} would contradict the process group, in use since "
                f"init() at {state.session.site}. Do this before init(), or call shutdown() first."
            )
        yield


def _set(values: Values, override: bool) -> None:
    """Assign standard variables, if they fit each other and `init()` has no session open."""
    check_ranges(values)
    with before_init(f"Setting {', '.join(value.variable for value in values)}"):
        assign(values, override=override)
    log_assigned(values)


def assign(values: Values, *, override: bool) -> None:
    """Write checked values, all or none."""
    with state.lock:
        earlier = state.assignments()
        for value in values:
            if value.variable in earlier and not override:
                first = earlier[value.variable]
                shown = HIDDEN if value.field.secret else first.text
                raise AlreadySetError(
                    f"Cannot set {value}: it was already set to {shown} at {first.source}. "
                    "Remove one of the calls, or pass override=True."
                )
        state.write({value.variable: Write(value.text, value.source) for value in values})


def log_assigned(values: Values) -> None:
    """Tell the debug log of assignments. Call this without the state's lock."""
    for value in values:
        if value.field in fields.NUMBERS:
            debug("set %s to %s at %s", value.variable, value.text, value.source)
        else:  # a user's variable or a URL may hold a secret
            debug("set %s at %s", value.variable, value.source)
