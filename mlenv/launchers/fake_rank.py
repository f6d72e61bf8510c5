"""A rank of a made-up job, for which a launcher tells the variables that it would set."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass


def numbered_hosts(count: int) -> list[str]:
    return [f"node{number:02}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class FakeRank:
    """The ranks fill the nodes in order. An attribute has the name of its field."""

    rank: int
    counts: Sequence[int]  # of ranks, by node
    hosts: Sequence[str]
    directory: str  # for host files
    master_port: int = 29500
    job_id: str = "4242"
    restart_count: int = 0

    @property
    def world_size(self) -> int:
        return sum(self.counts)

    @property
    def num_nodes(self) -> int:
        return len(self.counts)

    @property
    def node_rank(self) -> int:
        return sum(end <= self.rank for end in itertools.accumulate(self.counts))

    @property
    def local_rank(self) -> int:
        return self.rank - sum(self.counts[: self.node_rank])

    @property
    def local_world_size(self) -> int:
        return self.counts[self.node_rank]

    @property
    def master_addr(self) -> str:
        return self.hosts[0]

    @property
    def has_numbered_hosts(self) -> bool:
        return list(self.hosts) == numbered_hosts(self.num_nodes)

    def host_file(self, *first: str) -> str:
        path = os.path.join(self.directory, "-".join(("hosts", *first)))
        slots = [h for h, count in zip(self.hosts, self.counts, strict=True) for _ in range(count)]
        with open(path, "w") as file:
            file.writelines(f"{host}\n" for host in (*first, *slots))
        return path
