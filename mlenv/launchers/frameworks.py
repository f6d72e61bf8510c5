"""Training frameworks that start ranks themselves."""

from __future__ import annotations

from mlenv.core.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
    RANK,
    WORLD,
    WORLD_SIZE,
)
from mlenv.core.values import Environment, Values, known
from mlenv.errors import ConfigError
from mlenv.launchers.base import (
    Launcher,
    RankLauncher,
    Source,
)


class DeepSpeed(RankLauncher):
    """DeepSpeed's own launcher."""

    name = "deepspeed"
    markers = ("CROSS_RANK",)
    table = {
        RANK: "RANK",
        LOCAL_RANK: "LOCAL_RANK",
        WORLD_SIZE: "WORLD_SIZE",
        LOCAL_WORLD_SIZE: "LOCAL_SIZE",
        NODE_RANK: "CROSS_RANK",
        NUM_NODES: "CROSS_SIZE",
        MASTER_ADDR: "MASTER_ADDR",
        MASTER_PORT: "MASTER_PORT",
    }
    also_reads = ("LOCAL_WORLD_SIZE",)
    shows_all_the_same_gpus = True

    def detect(self, environ: Environment) -> Source | None:
        values = Values(*environ.read_table(self.table), environ.read(LOCAL_WORLD_SIZE))
        if not values.has(*WORLD):
            return None
        process_id = f"{environ.text('CROSS_RANK')} {environ.text('LOCAL_SIZE')}"
        return self.source(values)._replace(why="CROSS_RANK is set", process_id=process_id)


_MOST_RANKS_A_NODE = 1024


class Lightning(Launcher):
    """Lightning's own launcher, which sets no RANK."""

    name = "lightning"
    markers = ("NODE_RANK",)
    table = {
        LOCAL_RANK: "LOCAL_RANK",
        WORLD_SIZE: "WORLD_SIZE",
        NODE_RANK: "NODE_RANK",
        MASTER_ADDR: "MASTER_ADDR",
        MASTER_PORT: "MASTER_PORT",
    }
    also_reads = ("RANK", "LOCAL_WORLD_SIZE")
    shows_all_the_same_gpus = True

    def detect(self, environ: Environment) -> Source | None:
        values = Values(*environ.read_table(self.table), environ.read(LOCAL_WORLD_SIZE))
        if environ.text("RANK") or not values.has(LOCAL_RANK, WORLD_SIZE):
            return None
        return Source(
            Values(*values, *_implied(values)),
            self,
            why="NODE_RANK and LOCAL_RANK are set, but no RANK",
            defines_world=True,
            may_be_echo=True,
        )


def _implied(values: Values) -> Values:
    """Lightning gives each node the same number of ranks, but does not say how many."""
    for value in filter(
        None, map(values.get, (NODE_RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE))
    ):
        try:
            value.get()
        except ConfigError:
            return Values(value.as_field(RANK))  # which raises when it is read
    node, local, size = (values[field].get() for field in (NODE_RANK, LOCAL_RANK, WORLD_SIZE))
    stated = values.get(LOCAL_WORLD_SIZE)
    possible = [stated.get()] if stated else range(local + 1, min(size, _MOST_RANKS_A_NODE) + 1)
    fitting = [count for count in possible if size % count == 0 and size // count > node]
    source = "derived from NODE_RANK and LOCAL_RANK"
    if len(fitting) != 1:
        return Values(known(RANK, local, source) if node == 0 else None)
    return Values(
        known(RANK, node * fitting[0] + local, source),
        known(LOCAL_WORLD_SIZE, fitting[0], source),
        known(NUM_NODES, size // fitting[0], source),
    )


class Submitit(RankLauncher):
    """Its local executor. On a cluster, submitit starts its tasks through srun."""

    name = "submitit"
    markers = ("SUBMITIT_LOCAL_GLOBALID",)
    table = {
        RANK: "SUBMITIT_LOCAL_GLOBALID",
        LOCAL_RANK: "SUBMITIT_LOCAL_LOCALID",
        WORLD_SIZE: "SUBMITIT_LOCAL_NTASKS",
        NODE_RANK: "SUBMITIT_LOCAL_NODEID",
        NUM_NODES: "SUBMITIT_LOCAL_JOB_NUM_NODES",
        JOB_ID: "SUBMITIT_LOCAL_JOB_ID",
    }
    prefixes = ("SUBMITIT_",)
    is_single_node = True
