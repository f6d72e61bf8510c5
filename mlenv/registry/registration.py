"""`register_launcher()`: a launcher that mlenv does not know, as a table of its variables."""

from __future__ import annotations

from mlenv.core import fields
from mlenv.core.fields import AnyField
from mlenv.detection.base import Launcher, NodeLauncher, RankLauncher
from mlenv.errors import ConfigError, call_site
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

    Args:
        name: one word in lower case, for `mlenv show` and `MLENV_LAUNCHER`.
        rank: name this for a launcher that starts each rank.
        node_rank, num_nodes: name these, and no ranks or sizes, for one that starts a single
            process on each node.
        local_rank, world_size, local_world_size, master_addr, master_port, job_id: name those that
            it sets.

    Raises:
        ConfigError: a name is malformed or in use, or the variables fit neither kind of launcher.

    Example:
        env.register_launcher("grid", rank="GRID_TASK", world_size="GRID_TASKS")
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

    has_rank_sizes = any(field in table for field in (fields.WORLD_SIZE, *fields.LOCAL))
    launcher: Launcher
    if rank:
        launcher = RankLauncher()
        launcher.markers = (rank,)
    elif node_rank and num_nodes and not has_rank_sizes:
        launcher = NodeLauncher()
        launcher.markers = (node_rank,)
    else:
        raise ConfigError(f"{call} names no rank. Pass rank, or only node_rank and num_nodes.")
    launcher.name = name
    launcher.table = table

    with state.lock:
        if any(each.name == name and each.table == table for each in state.data.registered):
            return  # a notebook's cell may run twice
        if name in (Launcher.name, *(each.name for each in state.data.launchers)):
            raise ConfigError(f"{call} takes a name that is in use. Choose another.")
        state.register(launcher)
