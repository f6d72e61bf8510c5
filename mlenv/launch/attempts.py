"""What the nodes of `mlenv run` agree on. A round is one start of all their ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol, get_args

from mlenv.launch.job import Layout

# Each would explain those after it. An echo, as 0.3.0 sends it, is a broken connection.
_Kind = Literal["stall", "lost node", "failure", "echo"]


class Interrupted(Exception):
    """A signal to end has come while no ranks run."""


class RestartCounts(NamedTuple):
    restarts: int  # for any reason; the ranks' restart count
    failures: int
    budget: int  # how many failures are met with a restart


class Cause(NamedTuple):
    kind: _Kind
    time: float
    status: int
    text: str
    details: str = ""  # the traceback of a rank that the console does not show

    def order(self) -> tuple[int, float]:
        return get_args(_Kind).index(self.kind), self.time


class RoundEnd(NamedTuple):
    """How a round ended, on one node or on all."""

    cause: Cause | None
    was_cut_short: bool = False  # ranks were ended for another node's sake
    is_final: bool = False  # no round can follow

    @property
    def needs_restart(self) -> bool:
        return self.cause is not None or self.was_cut_short


class Nodes(Protocol):
    def meet(self, counts: RestartCounts) -> tuple[Layout, RestartCounts]:
        """Begin a round. A node that has joined late gets the others' counts."""

    def watch(
        self, is_failing: Callable[[], bool], end_the_ranks: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """While the ranks run: tell the others of a failure, and end the ranks after theirs."""

    def conclude(self, own: RoundEnd) -> RoundEnd:
        """Return how the round has ended for the job."""

    def leave(self, signal_name: str) -> None: ...
