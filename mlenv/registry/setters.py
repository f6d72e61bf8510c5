"""The functions that assign to the registry, and those that take assignments back."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import SupportsIndex

from mlenv.core import fields
from mlenv.core.fields import AnyField, Field, T
from mlenv.core.values import HIDDEN, Value, Values, known
from mlenv.detection.base import Launcher, NodeLauncher, RankLauncher
from mlenv.errors import AlreadySetError, ConfigError, call_site
from mlenv.registry.checks import check_ranges
from mlenv.registry.state import state


def set_rank(rank: int, *, override: bool = False) -> None:
    """Assign `RANK`. A second assignment needs `override=True`."""
    _set(Values(number(fields.RANK, rank)), override)


def set_local_rank(rank: int, *, override: bool = False) -> None:
    """Assign `LOCAL_RANK`. A second assignment needs `override=True`."""
    _set(Values(number(fields.LOCAL_RANK, rank)), override)


def set_world_size(world_size: int, *, override: bool = False) -> None:
    """Assign `WORLD_SIZE`. A second assignment needs `override=True`."""
    _set(Values(number(fields.WORLD_SIZE, world_size)), override)


def set_local_world_size(local_world_size: int, *, override: bool = False) -> None:
    """Assign `LOCAL_WORLD_SIZE`. A second assignment needs `override=True`."""
    _set(Values(number(fields.LOCAL_WORLD_SIZE, local_world_size)), override)


def set_master_addr(master_addr: str, *, override: bool = False) -> None:
    """Assign `MASTER_ADDR`. A second assignment needs `override=True`."""
    _set(Values(text(fields.MASTER_ADDR, master_addr)), override)


def set_master_port(port: int, *, override: bool = False) -> None:
    """Assign `MASTER_PORT`. A second assignment needs `override=True`."""
    _set(Values(number(fields.MASTER_PORT, port)), override)


def set_init_method(init_method: str, *, override: bool = False) -> None:
    """Assign `INIT_METHOD`. A second assignment needs `override=True`."""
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
    """Check the fields together, then assign all or none.

    `world_size` is required: it has a default only so that `local_rank`, before it, can have one.
    None leaves any other field alone.
    """
    world = number(fields.RANK, rank), number(fields.WORLD_SIZE, world_size)
    method = text(fields.INIT_METHOD, init_method)
    local = _given({fields.LOCAL_RANK: local_rank, fields.LOCAL_WORLD_SIZE: local_world_size})
    endpoint = _given({fields.MASTER_PORT: master_port, fields.MASTER_ADDR: master_addr})
    _set(Values(*world, method, *local, *endpoint), override)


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
    """Assign fields for one block, over any earlier assignment, then put everything back."""
    given = rank, local_rank, world_size, local_world_size, master_addr, master_port, init_method
    values = _given(dict(zip(fields.STANDARD, given, strict=True)))
    check_ranges(values)
    with contextlib.ExitStack() as stack:
        with before_init("scoped()"):
            stack.enter_context(state.scope([value.variable for value in values], fully=True))
            assign(values, override=True)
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
    return known(field, Value(field, field.variable, given, site).get(), site)


def _wrong_type(field: Field[T], given: object, site: str, wanted: str) -> ConfigError:
    problem = "is missing" if given is None else f"is a {type(given).__name__}"
    return ConfigError(f"{field.variable}={given!r} (from {site}) {problem}. Pass {wanted}.")


def _given(arguments: Mapping[AnyField, object]) -> Values:
    def checked(field: AnyField) -> Value[int] | Value[str]:
        is_text = field in (fields.MASTER_ADDR, fields.INIT_METHOD)
        return (text if is_text else number)(field, arguments[field])

    return Values(*(checked(field) for field, given in arguments.items() if given is not None))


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
    check_ranges(values)
    with before_init(f"Setting {', '.join(value.variable for value in values)}"):
        assign(values, override=override)


def assign(values: Values, *, override: bool) -> None:
    """Write checked values, all or none."""
    with state.lock:
        earlier = state.assignments()
        for value in values:
            if not override and (first := earlier.get(value.variable)):
                shown = HIDDEN if value.field.secret else first.text
                raise AlreadySetError(
                    f"Cannot set {value}: it was already set to {shown} at {first.source}. "
                    "Remove one of the calls, or pass override=True."
                )
        state.assign({value.variable: (value.text, value.source) for value in values})


def register_launcher(
    name: str,
    *,
    rank: str | None = None,
    local_rank: str | None = None,
    world_size: str | None = None,
    local_world_size: str | None = None,
    node_rank: str | None = None,
    num_nodes: str | None = None,
    master_addr: str | None = None,
    master_port: str | None = None,
    job_id: str | None = None,
) -> None:
    """Teach mlenv a launcher, by naming the variable that it sets for each field.

    Name `rank` for one that starts each rank, or else `node_rank` and `num_nodes` for one that
    starts a process on each node.
    """
    given: dict[AnyField, str | None] = {
        fields.RANK: rank,
        fields.LOCAL_RANK: local_rank,
        fields.WORLD_SIZE: world_size,
        fields.LOCAL_WORLD_SIZE: local_world_size,
        fields.NODE_RANK: node_rank,
        fields.NUM_NODES: num_nodes,
        fields.MASTER_ADDR: master_addr,
        fields.MASTER_PORT: master_port,
        fields.JOB_ID: job_id,
    }
    table = {field: variable for field, variable in given.items() if variable is not None}
    call = f"register_launcher({name!r}) at {call_site()}"
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier() and name.islower()):
        raise ConfigError(f"{call} has a bad name. Use one word in lower case.")
    for field, variable in table.items():
        if not (isinstance(variable, str) and variable.isidentifier()):
            raise ConfigError(f"{call} has {field.name}={variable!r}. Pass the name of a variable.")
    marker = rank or (num_nodes and node_rank)
    if not marker or (not rank and table.keys() & {fields.WORLD_SIZE, *fields.LOCAL}):
        raise ConfigError(f"{call} names no rank. Pass rank, or only node_rank and num_nodes.")

    launcher = RankLauncher() if rank else NodeLauncher()
    launcher.name, launcher.markers, launcher.table = name, (marker,), table
    with state.lock:
        if any((each.name, each.table) == (name, table) for each in state.data.registered):
            return  # a notebook's cell may run twice
        if name in (Launcher.name, *(each.name for each in state.data.launchers)):
            raise ConfigError(f"{call} takes a name that is in use. Choose another.")
        state.register(launcher)
