"""Training frameworks that start ranks themselves."""

from __future__ import annotations

from mlenv.core import fields
from mlenv.core.values import Environment, Values, known
from mlenv.detection.base import Launcher, RankLauncher, Source
from mlenv.errors import ConfigError


class DeepSpeed(RankLauncher):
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
    """Lightning gives each node the same number of ranks, but does not say how many."""
    numbers = (fields.NODE_RANK, fields.LOCAL_RANK, fields.WORLD_SIZE, fields.LOCAL_WORLD_SIZE)
    for value in filter(None, map(values.get, numbers)):
        try:
            value.get()
        except ConfigError:
            return Values(value.as_field(fields.RANK))  # which raises when it is read
    node, local, size = (values[field].get() for field in numbers[:3])
    stated = values.get(fields.LOCAL_WORLD_SIZE)
    possible = [stated.get()] if stated else range(local + 1, min(size, _MOST_RANKS_A_NODE) + 1)
    fitting = [count for count in possible if size % count == 0 and size // count > node]
    source = "derived from NODE_RANK and LOCAL_RANK"
    if len(fitting) != 1:
        return Values(known(fields.RANK, local, source) if node == 0 else None)
    return Values(
        known(fields.RANK, node * fitting[0] + local, source),
        known(fields.LOCAL_WORLD_SIZE, fitting[0], source),
        known(fields.NUM_NODES, size // fitting[0], source),
    )


class Submitit(RankLauncher):
    """Its local executor. On a cluster, submitit starts its tasks through srun."""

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
