"""Amazon SageMaker training jobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
    Field,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.launchers.formats import LEAVE_IT, listed_host, parse_json
from mlenv.values import Environment, Values

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


def _parse_hosts(text: str) -> list[str]:
    """Keep the order, which all nodes share: the master is first, and algo-10 before algo-2."""
    hosts = parse_json(text)
    if not (isinstance(hosts, list) and hosts and all(isinstance(host, str) for host in hosts)):
        raise ValueError(f"is not a list of hosts. {LEAVE_IT}")
    return hosts


_HOSTS = Field("hosts", "SM_HOSTS", _parse_hosts)


class SageMaker(NodeLauncher):
    name = "sagemaker"
    markers = ("SM_HOSTS",)
    table = {MASTER_ADDR: "SM_MASTER_ADDR", MASTER_PORT: "SM_MASTER_PORT"}
    also_reads = ("SM_CURRENT_HOST", "SM_NUM_GPUS")
    prefixes = ("SM_",)

    def detect(self, environ: Environment) -> Source | None:
        hosts = environ.read(_HOSTS)
        if hosts is None:
            return None

        def position(host: str) -> int:
            master = environ.text("SM_MASTER_ADDR")
            ordered = sorted(hosts.get(), key=lambda other: other != master)
            if host not in ordered:
                raise ValueError(f"is not among {hosts}. {LEAVE_IT}")
            return ordered.index(host)

        values = Values(
            *environ.read_table(self.table),
            environ.derive(NODE_RANK, "SM_CURRENT_HOST", position),
            environ.derive(NUM_NODES, "SM_HOSTS", lambda _: len(hosts.get())),
        )
        master = environ.derive(MASTER_ADDR, "SM_HOSTS", lambda _: listed_host(hosts.get()[0]))
        return self.source(environ, values, master, gpus=environ.text("SM_NUM_GPUS"))

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {
            "SM_HOSTS": list(rank.hosts),
            "SM_CURRENT_HOST": rank.hosts[rank.node_rank],
            **dict.fromkeys(self.table.values()),
        }
