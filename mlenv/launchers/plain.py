"""The standard variables, set by hand or by a launcher that leaves no mark of its own."""

from __future__ import annotations

from mlenv.fields import (
    NODE_RANK,
    STANDARD,
    WORLD,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    Launcher,
    Source,
)
from mlenv.values import Environment

NODE_COUNT = "NNODES"  # launch scripts set it for torchrun, beside NODE_RANK


class Plain(Launcher):
    name = "env"
    table = {field: field.variable for field in (*STANDARD, NODE_RANK)}
    also_reads = (NODE_COUNT,)
    is_plain = True

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        defines_world = values.has(*WORLD)
        if not defines_world or values[WORLD_SIZE].text in ("1", environ.text("LOCAL_WORLD_SIZE")):
            values = values.only(STANDARD)  # NODE_RANK is then about some other world
        why, advice = "RANK and WORLD_SIZE are set", _advice(environ)
        return Source(values, self, why=why, defines_world=defines_world, advice=advice)


def _advice(environ: Environment) -> str:
    nodes, node = environ.text(NODE_COUNT), environ.text("NODE_RANK")
    if nodes in (None, "1") or node is None:
        return ""
    return (
        f"{NODE_COUNT}={nodes} and NODE_RANK={node} (from the environment) describe a job of "
        "several nodes, but this process runs alone. Start it with `mlenv run` on each node."
    )
