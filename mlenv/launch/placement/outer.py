"""The outer launcher: whatever has started `mlenv run`, such as srun or a cloud platform."""

from __future__ import annotations

from mlenv.core.fields import LOCAL_WORLD_SIZE, NODE_RANK, RANK, WORLD_SIZE
from mlenv.core.values import Value, Values
from mlenv.detection.base import Source
from mlenv.detection.torchrun import Plain
from mlenv.errors import ConfigError
from mlenv.registry.current import current


def outer_launcher() -> Source | None:
    """Return the launcher that started this process as a node; `.env` cannot stand in for one."""
    if is_inside_a_rank():
        return None
    return _innermost_launcher() or _described_node()


def is_inside_a_rank() -> bool:
    """Tell whether a rank of another job has started this process, and not a launcher of nodes."""
    source = _innermost_launcher()
    if source is None:
        return False
    if source.launcher.starts_workers:
        return True
    # The standard variables may describe a node or a rank. Only a rank calls `init()`.
    return source.launcher.is_plain and bool(current().resolution.parents_note.init)


def _innermost_launcher() -> Source | None:
    launchers = current().resolution.launchers
    return next((source for source in launchers if source.defines_world), None)


def _described_node() -> Source | None:
    """Read the variables with which a platform such as MosaicML describes a node and its job."""
    environ = current().environ
    node = environ.read(NODE_RANK)
    size = environ.read(WORLD_SIZE)
    local_size = environ.read(LOCAL_WORLD_SIZE)
    if not (node and size and local_size):
        return None
    try:
        count, rest = divmod(size.get(), local_size.get())
        if rest or node.get() >= count:
            return None  # WORLD_SIZE counts something else
    except ConfigError:
        return None  # flags may make them needless
    values = Values(
        node.as_field(RANK),
        Value(WORLD_SIZE, "WORLD_SIZE/LOCAL_WORLD_SIZE", str(count), "the environment"),
    )
    return Source(values, Plain(), defines_world=True, per_node=True, promised_ranks=local_size)
