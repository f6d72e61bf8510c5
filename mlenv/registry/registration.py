"""`register_launcher()`."""

from __future__ import annotations

from mlenv.errors import ConfigError, call_site
from mlenv.fields import (
    JOB_ID,
    LOCAL,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
    RANK,
    WORLD_SIZE,
    AnyField,
)
from mlenv.launchers.base import Launcher, NodeLauncher, RankLauncher
from mlenv.registry.state import state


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
        RANK: rank,
        LOCAL_RANK: local_rank,
        WORLD_SIZE: world_size,
        LOCAL_WORLD_SIZE: local_world_size,
        NODE_RANK: node_rank,
        NUM_NODES: num_nodes,
        MASTER_ADDR: master_addr,
        MASTER_PORT: master_port,
        JOB_ID: job_id,
    }
    table = {field: variable for field, variable in given.items() if variable is not None}
    call = f"register_launcher({name!r}) at {call_site()}"
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier() and name.islower()):
        raise ConfigError(f"{call} has a bad name. Use one word in lower case.")
    for field, variable in table.items():
        if not (isinstance(variable, str) and variable.isidentifier()):
            raise ConfigError(f"{call} has {field.name}={variable!r}. Pass the name of a variable.")
    marker = rank or (num_nodes and node_rank)
    if not marker or (not rank and table.keys() & {WORLD_SIZE, *LOCAL}):
        raise ConfigError(f"{call} names no rank. Pass rank, or only node_rank and num_nodes.")

    launcher = RankLauncher() if rank else NodeLauncher()
    launcher.name, launcher.markers, launcher.table = name, (marker,), table
    with state.lock:
        if any((each.name, each.table) == (name, table) for each in state.data.registered):
            return  # a notebook's cell may run twice
        if name in (Launcher.name, *(each.name for each in state.data.launchers)):
            raise ConfigError(f"{call} takes a name that is in use. Choose another.")
        state.register(launcher)
