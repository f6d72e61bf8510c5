"""Which ranks of a job run on which node, and where they meet."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A job as one of its nodes sees it."""

    sizes: Sequence[int]  # of ranks, by node
    node_rank: int
    master_addr: str
    master_port: int
    run_id: str
    interface: str | None = None  # for gloo

    @property
    def ranks(self) -> range:
        """This node's ranks."""
        first = sum(self.sizes[: self.node_rank])
        return range(first, first + self.sizes[self.node_rank])


def new_run_id(prefix: str = "mlenv") -> str:
    return f"{prefix}-{os.urandom(6).hex()}"
