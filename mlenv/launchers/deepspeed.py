"""DeepSpeed's own launcher."""

from __future__ import annotations

from mlenv.fields import (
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
from mlenv.launchers.base import (
    RankLauncher,
    Source,
)
from mlenv.values import Environment, Values


class DeepSpeed(RankLauncher):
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
