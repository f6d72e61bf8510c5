"""SkyPilot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    JOB_ID,
    MASTER_ADDR,
    NODE_RANK,
    NUM_NODES,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.launchers.formats import listed_host
from mlenv.values import Environment, Values

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


class SkyPilot(NodeLauncher):
    name = "skypilot"
    markers = ("SKYPILOT_NODE_RANK",)
    table = {
        NODE_RANK: "SKYPILOT_NODE_RANK",
        NUM_NODES: "SKYPILOT_NUM_NODES",
        JOB_ID: "SKYPILOT_TASK_ID",
    }
    also_reads = ("SKYPILOT_NODE_IPS", "SKYPILOT_NUM_GPUS_PER_NODE")
    prefixes = ("SKYPILOT_",)

    def detect(self, environ: Environment) -> Source | None:
        addresses = "SKYPILOT_NODE_IPS"
        counted = environ.derive(NUM_NODES, addresses, lambda lines: len(lines.split()))
        return self.source(
            environ,
            Values(counted, *environ.read_table(self.table)),
            environ.derive(MASTER_ADDR, addresses, lambda lines: listed_host(lines.split()[0])),
            gpus=environ.text("SKYPILOT_NUM_GPUS_PER_NODE"),
        )

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"SKYPILOT_NODE_IPS": "\n".join(rank.hosts)}
