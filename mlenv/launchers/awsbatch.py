"""AWS Batch multi-node parallel jobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    JOB_ID,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
    RESTART_COUNT,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
    derive_port,
)
from mlenv.parsers import parse_count, parse_host, parse_index
from mlenv.values import Environment, Values, known

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank

_MAIN_INDEX = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
_MAIN_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


def _without_node(job_id: str) -> str:
    return job_id.partition("#")[0]


class AwsBatch(NodeLauncher):
    name = "awsbatch"
    markers = ("AWS_BATCH_JOB_NODE_INDEX",)
    table = {
        NODE_RANK: "AWS_BATCH_JOB_NODE_INDEX",
        NUM_NODES: "AWS_BATCH_JOB_NUM_NODES",
        JOB_ID: "AWS_BATCH_JOB_ID",
        RESTART_COUNT: "AWS_BATCH_JOB_ATTEMPT",
    }
    also_reads = (_MAIN_INDEX, _MAIN_ADDRESS)
    prefixes = ("AWS_BATCH_",)

    def detect(self, environ: Environment) -> Source | None:
        table, main = self.table, environ.read(NODE_RANK, _MAIN_INDEX)

        def main_first(text: str) -> int:
            """Only the main node has an address that the others know, so it must hold rank 0."""
            index, main_index = parse_index(text), main.get() if main else 0
            return 0 if index == main_index else index + (index < main_index)

        values = Values(
            *environ.read_table(table),
            environ.derive(NODE_RANK, table[NODE_RANK], main_first),
            environ.read(JOB_ID, table[JOB_ID], _without_node),
            environ.derive(RESTART_COUNT, table[RESTART_COUNT], lambda n: parse_count(n) - 1),
        )
        master = environ.derive(MASTER_ADDR, _MAIN_ADDRESS, parse_host)
        is_main = environ.text(table[NODE_RANK]) == (main.text if main else "0")
        if master is None and is_main and environ.hostname:
            master = known(MASTER_ADDR, environ.hostname, "derived: this is the main node")
        port = environ.derive(MASTER_PORT, table[JOB_ID], lambda id: derive_port(_without_node(id)))
        return self.source(environ, values, master, port)

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {
            "AWS_BATCH_JOB_ID": f"{rank.job_id}#{rank.rank}",
            "AWS_BATCH_JOB_ATTEMPT": 1,
            _MAIN_INDEX: 0,
            _MAIN_ADDRESS: rank.master_addr if rank.rank else None,
        }
