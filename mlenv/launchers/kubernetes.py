"""A Kubernetes indexed Job. The user gives the number of pods in WORLD_SIZE, and the master."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    NODE_RANK,
    NUM_NODES,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.values import Environment

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


class Kubernetes(NodeLauncher):
    name = "kubernetes"
    markers = ("JOB_COMPLETION_INDEX",)
    table = {NODE_RANK: "JOB_COMPLETION_INDEX", NUM_NODES: "WORLD_SIZE"}
    also_reads = ("RANK", "LOCAL_RANK")

    def detect(self, environ: Environment) -> Source | None:
        if environ.text("WORLD_SIZE") == "1":
            return None  # the pods are independent tasks
        source = super().detect(environ)
        # If a launcher inside the pod has set WORLD_SIZE, it no longer counts pods.
        return source if source and (source.explains or not environ.text("RANK")) else None

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"MASTER_ADDR": rank.master_addr, "MASTER_PORT": rank.master_port}
