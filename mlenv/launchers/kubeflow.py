"""Kubeflow's PyTorchJob and Trainer v2. Both start one pod a node, and expect torchrun in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.values import Environment, Values

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


class Kubeflow(NodeLauncher):
    name = "kubeflow"
    markers = ("PET_NNODES",)
    table = {
        NODE_RANK: "PET_NODE_RANK",
        NUM_NODES: "PET_NNODES",
        MASTER_ADDR: "PET_MASTER_ADDR",
        MASTER_PORT: "PET_MASTER_PORT",
    }
    also_reads = ("PET_NPROC_PER_NODE", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    prefixes = ("PET_",)

    def detect(self, environ: Environment) -> Source | None:
        values = environ.read_table(self.table)
        if not environ.text("LOCAL_RANK"):
            values = Values(environ.read(NODE_RANK, "RANK"), *values)
        nodes = values[NUM_NODES]
        if ":" in nodes.text or NODE_RANK not in values:
            advice = (
                f"{nodes} describes an elastic Kubeflow job, in which torchrun numbers "
                "the nodes, so this process runs alone. Start it with torchrun."
            )
            advice = "" if nodes.text == "1" else advice
            return Source(Values(), self, advice=advice, has_idle_nodes=True)
        promised = environ.read(LOCAL_WORLD_SIZE, "PET_NPROC_PER_NODE")
        if promised and promised.text in ("auto", "cpu", "gpu", "xpu"):
            promised = None
        return self.source(environ, values, promised_ranks=promised)

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"PET_NPROC_PER_NODE": "auto"}
