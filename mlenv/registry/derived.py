"""Values that follow from the launcher."""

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
from mlenv.registry.resolution import Resolution


def with_derived_layout(layers: Resolution) -> Resolution:
    def derive(field: Field[int]) -> Value[int] | None:
        size = layers.get(WORLD_SIZE)
        if size is None or size == 1:
            return None
        if layers.on_one_node():
            rank = layers.get(RANK)
            number = {LOCAL_RANK: rank, LOCAL_WORLD_SIZE: size, NODE_RANK: 0, NUM_NODES: 1}[field]
            return None if number is None else known(field, number, "derived: one node")
        if field is LOCAL_RANK and layers.get(LOCAL_WORLD_SIZE) == 1:
            return known(field, 0, "derived: one rank on this node")
        return None

    return layers.with_derived(*(deferred(field, derive) for field in (*LOCAL, *NODE)))


def without_laptop_endpoint(layers: Resolution) -> Resolution:
    return layers.where(lambda s, value: s.kind != "dotenv" or not is_laptop_only(value, layers))


def is_laptop_only(value: Value[T], layers: Resolution) -> bool:
    """Tell whether a value from `.env` would tie a job on several nodes to loopback."""
    return names_loopback(value) and layers.launched_on_several_nodes()


def names_loopback(value: Value[T]) -> bool:
    if value.field is MASTER_ADDR:
        return is_loopback(str(value.get()))
    if value.field is INIT_METHOD:
        url = str(value.get())
        return url.startswith("tcp://") and is_loopback(split_tcp_url(url)[0])
    return value.variable.endswith("_SOCKET_IFNAME") and value.text in ("lo", "lo0")


def with_derived_endpoint(layers: Resolution) -> Resolution:
    is_launched = any(s.defines_world and not s.launcher.is_plain for s in layers.launchers)

    def derive(field: Field[T]) -> Value[T] | None:
        if not is_launched and layers.is_alone():
            return None
        origin = next((source for source in layers.launchers if field in source.derived), None)
        if field is MASTER_ADDR:
            # An outer launcher's first host may be another machine than this world's.
            is_ours = origin and origin.defines_world and layers.agrees(origin)
            if not is_ours and layers.on_one_node():
                return Value(field, field.variable, LOOPBACK, "derived: one node")
        return origin.derived[field] if origin else None

    return layers.with_derived(deferred(MASTER_ADDR, derive), deferred(MASTER_PORT, derive))
