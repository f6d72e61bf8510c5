"""Training frameworks that start ranks themselves."""

from __future__ import annotations

from mlenv.core import fields
from mlenv.core.values import Environment, Values, known
from mlenv.detection.base import Launcher, RankLauncher, Source
from mlenv.errors import ConfigError


class DeepSpeed(RankLauncher):
    """The `deepspeed` command, which sets the standard variables and a few of its own."""

    name = "deepspeed"
    markers = ("CROSS_RANK",)
    table = {
        fields.RANK: "RANK",
        fields.LOCAL_RANK: "LOCAL_RANK",
        fields.WORLD_SIZE: "WORLD_SIZE",
        fields.LOCAL_WORLD_SIZE: "LOCAL_SIZE",
        fields.NODE_RANK: "CROSS_RANK",
        fields.NUM_NODES: "CROSS_SIZE",
        fields.MASTER_ADDR: "MASTER_ADDR",
        fields.MASTER_PORT: "MASTER_PORT",
    }
    also_reads = ("LOCAL_WORLD_SIZE",)
    starts_workers = True
    shows_all_the_same_gpus = True

    def detect(self, environ: Environment) -> Source | None:
        values = Values(environ.read(fields.LOCAL_WORLD_SIZE), *environ.read_table(self.table))
        if not values.has(*fields.WORLD):
            return None
        process_id = f"{environ.text('CROSS_RANK')} {environ.text('LOCAL_SIZE')}"
        return self.source(values)._replace(why="CROSS_RANK is set", process_id=process_id)


_MOST_RANKS_A_NODE = 1024


class Lightning(Launcher):
    """Lightning's own launcher, which sets no RANK."""

    name = "lightning"
    markers = ("NODE_RANK",)
    table = {
        fields.LOCAL_RANK: "LOCAL_RANK",
        fields.WORLD_SIZE: "WORLD_SIZE",
        fields.NODE_RANK: "NODE_RANK",
        fields.MASTER_ADDR: "MASTER_ADDR",
        fields.MASTER_PORT: "MASTER_PORT",
    }
    also_reads = ("RANK", "LOCAL_WORLD_SIZE")
    is_unmarked = True
    shows_all_the_same_gpus = True

    def detect(self, environ: Environment) -> Source | None:
        values = Values(*environ.read_table(self.table), environ.read(fields.LOCAL_WORLD_SIZE))
        if environ.text("RANK") or not values.has(fields.LOCAL_RANK, fields.WORLD_SIZE):
            return None
        return Source(
            Values(*values, *_implied(values)),
            self,
            why="NODE_RANK and LOCAL_RANK are set, but no RANK",
            defines_world=True,
            has_shared_variables=True,
        )


def _implied(values: Values) -> Values:
    """Work out the rank that Lightning does not state.

    Each node has the same number of ranks, but Lightning does not say how many. Often only one
    number fits the node rank, the local rank and the world size.
    """
    for field in (fields.NODE_RANK, fields.LOCAL_RANK, fields.WORLD_SIZE, fields.LOCAL_WORLD_SIZE):
        try:
            if field in values:
                values[field].get()
        except ConfigError:
            return Values(values[field].as_field(fields.RANK))  # which raises when it is read
    node = values[fields.NODE_RANK].get()
    local = values[fields.LOCAL_RANK].get()
    size = values[fields.WORLD_SIZE].get()
    stated = values.get(fields.LOCAL_WORLD_SIZE)
    possible = [stated.get()] if stated else range(local + 1, min(size, _MOST_RANKS_A_NODE) + 1)
    fitting = [count for count in possible if size % count == 0 and size // count > node]
    source = "derived from NODE_RANK and LOCAL_RANK"
    if len(fitting) == 1:
        (per_node,) = fitting
        return Values(
            known(fields.RANK, node * per_node + local, source),
            known(fields.LOCAL_WORLD_SIZE, per_node, source),
            known(fields.NUM_NODES, size // per_node, source),
        )
    if node == 0:
        return Values(known(fields.RANK, local, source))
    return Values()


class Submitit(RankLauncher):
    """Submitit's local executor. On a cluster, it starts its tasks through srun."""

    name = "submitit"
    markers = ("SUBMITIT_LOCAL_GLOBALID",)
    table = {
        fields.RANK: "SUBMITIT_LOCAL_GLOBALID",
        fields.LOCAL_RANK: "SUBMITIT_LOCAL_LOCALID",
        fields.WORLD_SIZE: "SUBMITIT_LOCAL_NTASKS",
        fields.NODE_RANK: "SUBMITIT_LOCAL_NODEID",
        fields.NUM_NODES: "SUBMITIT_LOCAL_JOB_NUM_NODES",
        fields.JOB_ID: "SUBMITIT_LOCAL_JOB_ID",
    }
    prefixes = ("SUBMITIT_",)
    is_single_node = True
