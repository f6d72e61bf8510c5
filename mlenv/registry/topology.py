"""All of a process's fields as one record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlenv.core import fields
from mlenv.core.values import Environment, Values
from mlenv.registry.caching import getter
from mlenv.registry.checks import checked_values
from mlenv.registry.current import current, resolution_of
from mlenv.registry.resolution import Resolution


class _FrozenDict(dict[str, str]):
    """A read-only dict. Unlike a mapping proxy, it survives pickle, `asdict()` and JSON."""

    def __refuse(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a topology's sources are read-only")

    __setitem__ = __delitem__ = __ior__ = __refuse  # type: ignore[assignment]
    clear = pop = popitem = setdefault = update = __refuse  # type: ignore[assignment]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Who a process is and where its job meets. None marks what cannot be told.

    Attributes:
        rank, local_rank, world_size, local_world_size, master_addr, master_port, init_method,
            node_rank, num_nodes: as their getters give them.
        launcher: the launcher's name, such as `slurm`; `none` for a lone process.
        sources: for each field's name, where its value came from.
    """

    rank: int | None
    local_rank: int | None
    world_size: int | None
    local_world_size: int | None
    master_addr: str | None
    master_port: int | None
    init_method: str | None
    node_rank: int | None
    num_nodes: int | None
    launcher: str
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", _FrozenDict(self.sources))


def to_topology(values: Values, launcher: str) -> Topology:
    attributes: dict[str, Any] = {}
    sources = {}
    for each in fields.TOPOLOGY:
        value = values.get(each)
        attributes[each.name] = value.get() if value else None
        sources[each.name] = value.source if value else "unset"
    return Topology(**attributes, launcher=launcher, sources=sources)


def resolve(environ: Mapping[str, str], hostname: str | None = None) -> Topology:
    """Work out a topology from `environ` alone: no `.env`, DNS, socket or subprocess.

    Args:
        environ: the variables of a process, which need not be this one.
        hostname: that process's host, by which some launchers tell its node.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        assert env.resolve({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}).rank == 1
    """
    resolution = resolution_of(Environment(environ, hostname=hostname))
    return to_topology(checked_values(resolution), resolution.launcher_name())


def current_values() -> tuple[Resolution, Values]:
    """Return this process's resolution, and its checked values."""
    resolution = current().resolution
    return resolution, checked_values(resolution)


@getter
def topology() -> Topology:
    """Return this process's topology, with its fields checked against each other.

    Raises:
        ConfigError: a variable is malformed, or at odds with another.

    Example:
        print(env.topology().launcher, env.topology().sources["rank"])
    """
    resolution, values = current_values()
    return to_topology(values, resolution.launcher_name())
