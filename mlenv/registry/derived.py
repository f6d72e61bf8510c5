"""The third step of precedence: values that nothing states, but that follow from the launcher."""

from __future__ import annotations

from mlenv.core.fields import (
    INIT_METHOD,
    LOCAL,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    LOOPBACK,
    MASTER_ADDR,
    MASTER_PORT,
    NODE,
    NODE_RANK,
    NUM_NODES,
    RANK,
    WORLD_SIZE,
    Field,
    T,
    is_loopback,
    split_tcp_url,
)
from mlenv.core.values import Value, deferred, known
from mlenv.detection.base import Source
from mlenv.registry.resolution import Resolution


def with_derived_layout(resolution: Resolution) -> Resolution:
    """Add the local and node numbers of a world on one node, or of a node with one rank."""

    def derive(field: Field[int]) -> Value[int] | None:
        size = resolution.get(WORLD_SIZE)
        if size is None or size == 1:
            return None
        if resolution.on_one_node():
            rank = resolution.get(RANK)
            number = {LOCAL_RANK: rank, LOCAL_WORLD_SIZE: size, NODE_RANK: 0, NUM_NODES: 1}[field]
            return None if number is None else known(field, number, "derived: one node")
        if field is LOCAL_RANK and resolution.get(LOCAL_WORLD_SIZE) == 1:
            return known(field, 0, "derived: one rank on this node")
        return None

    return resolution.with_derived(*(deferred(field, derive) for field in (*LOCAL, *NODE)))


def with_derived_endpoint(resolution: Resolution) -> Resolution:
    """Add the master and port that the innermost launcher implies. A lone process needs none."""
    launchers = resolution.launchers
    is_launched = any(each.defines_world and not each.launcher.is_plain for each in launchers)

    def derive(field: Field[T]) -> Value[T] | None:
        if not is_launched and resolution.is_alone():
            return None
        origin = next((source for source in launchers if field in source.derived), None)
        if field is MASTER_ADDR:
            # An outer launcher's first host may be another machine than this world's.
            is_ours = origin is not None and origin.defines_world and resolution.agrees(origin)
            if not is_ours and resolution.on_one_node():
                return Value(field, field.variable, LOOPBACK, "derived: one node")
        return None if origin is None else origin.derived[field]

    return resolution.with_derived(deferred(MASTER_ADDR, derive), deferred(MASTER_PORT, derive))


def without_laptop_endpoint(resolution: Resolution) -> Resolution:
    """Drop a loopback address of `.env` where it cannot work, so that the derived one counts."""
    if not any(resolution.left_to_dotenv.values):
        return resolution

    def counts(source: Source, value: Value[T]) -> bool:
        return source.kind != "dotenv" or not is_laptop_only(value, resolution)

    return resolution.where(counts)


def is_laptop_only(value: Value[T], resolution: Resolution) -> bool:
    """Tell whether a value from `.env` would tie a job on several nodes to loopback."""
    return names_loopback(value) and resolution.launched_on_several_nodes()


def names_loopback(value: Value[T]) -> bool:
    """Tell whether a value is the address, or the network interface, of this machine alone."""
    if value.field is MASTER_ADDR:
        return is_loopback(str(value.get()))
    if value.field is INIT_METHOD:
        url = str(value.get())
        if not url.startswith("tcp://"):
            return False
        host, _ = split_tcp_url(url)
        return is_loopback(host)
    return value.variable.endswith("_SOCKET_IFNAME") and value.text in ("lo", "lo0")
