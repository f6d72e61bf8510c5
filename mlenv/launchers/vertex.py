"""Vertex AI custom jobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    JOB_ID,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    NUM_NODES,
)
from mlenv.launchers.base import (
    NodeLauncher,
    Source,
)
from mlenv.launchers.formats import LEAVE_IT, parse_json
from mlenv.parsers import split_tcp_url
from mlenv.values import Environment, Values

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank

# Pools 2 and 3 hold parameter or reduction servers and evaluators.
_WORKER_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


def _parse_spec(text: str) -> tuple[int | None, list[str]]:
    """Return this node's place among the workers, if it is one, and their addresses."""
    spec = parse_json(text)
    try:
        pool, index = spec["task"]["type"], spec["task"]["index"]
        workers = [
            (name, place, address)
            for name in _WORKER_POOLS
            for place, address in enumerate(_strings(spec["cluster"].get(name, [])))
        ]
        places = [worker[:2] for worker in workers]
        position = places.index((pool, index)) if pool in _WORKER_POOLS else None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ValueError(f"does not place this task in a cluster. {LEAVE_IT}") from None
    return position, [address for _, _, address in workers]


def _strings(items: object) -> list[str]:
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        raise TypeError
    return items


def _master(text: str) -> tuple[str, int]:
    address = _parse_spec(text)[1][0]
    try:
        return split_tcp_url(address)
    except ValueError:
        raise ValueError(f"lists {address[:80]!r}, which is no HOST:PORT. {LEAVE_IT}") from None


def _node_rank(text: str) -> int:
    return _parse_spec(text)[0] or 0


class Vertex(NodeLauncher):
    name = "vertex"
    markers = ("CLUSTER_SPEC",)
    table = {JOB_ID: "CLOUD_ML_JOB_ID"}

    def detect(self, environ: Environment) -> Source | None:
        job = environ.read_table(self.table)
        try:
            if _parse_spec(environ.text("CLUSTER_SPEC") or "")[0] is None:
                return Source(job, self, why="this Vertex task is no worker")
        except ValueError:
            pass  # the getter that needs the bad value reports it
        values = Values(
            *job,
            environ.derive(NODE_RANK, "CLUSTER_SPEC", _node_rank),
            environ.derive(NUM_NODES, "CLUSTER_SPEC", lambda text: len(_parse_spec(text)[1])),
        )
        return self.source(
            environ,
            values,
            environ.derive(MASTER_ADDR, "CLUSTER_SPEC", lambda text: _master(text)[0]),
            environ.derive(MASTER_PORT, "CLUSTER_SPEC", lambda text: _master(text)[1]),
        )

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        first, *others = (f"{host}:{rank.master_port}" for host in rank.hosts)
        task = {"type": f"workerpool{min(rank.rank, 1)}", "index": max(rank.rank - 1, 0)}
        cluster = {"workerpool0": [first], "workerpool1": others}
        return {"CLUSTER_SPEC": {"cluster": cluster, "task": task}}
