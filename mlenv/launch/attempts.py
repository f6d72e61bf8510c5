"""How an attempt ends, and what follows. An attempt is one start of the ranks of all nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mlenv.launch.processes.failure import Failure, Reason, cause_first
from mlenv.launch.processes.layout import Layout


class Interrupted(Exception):
    """A signal to end has come while the nodes meet."""


class RestartCounts(NamedTuple):
    restarts: int  # for any reason; the ranks' restart count
    failures: int
    max_restarts: int  # how many failures are met with a restart


_FREE_OF_CHARGE = (Reason.EARLY_WARNING, Reason.NODE_LEFT, Reason.NODE_CAME)


def is_failure(cause: Failure) -> bool:
    """Tell whether something has gone wrong. Only then does a restart count against the limit."""
    return cause.reason not in _FREE_OF_CHARGE


def exit_status(cause: Failure) -> int:
    """Return the status for a job that ends with this, as a shell would give it."""
    return 128 + cause.killed_by if cause.killed_by else cause.status


def node_failure(reason: Reason, text: str, status: int = 1) -> Failure:
    """Return a cause that is no rank's. It has no time, so it outranks a rank's of that reason."""
    return Failure(reason, time=0.0, status=status, text=text)


def main_cause(causes: Iterable[Failure | None]) -> Failure | None:
    """Return the one that explains the others."""
    ordered = cause_first(cause for cause in causes if cause)
    return ordered[0] if ordered else None


@dataclass(frozen=True)
class NodeReport:
    """How one node's ranks have ended."""

    cause: Failure | None
    was_cut_short: bool = False  # they were told to end for another node's sake
    ran_to_end: bool = False  # see `Outcome`


@dataclass(frozen=True)
class Verdict:
    """How an attempt has ended for the whole job."""

    cause: Failure | None  # None if the job has finished
    next_counts: RestartCounts | None = None  # None if no attempt follows
    remark: str = ""  # for the user, where the cause does not tell why none follows


def judge(cause: Failure | None, counts: RestartCounts, why_closed: str = "") -> Verdict:
    """Decide whether another attempt follows. `why_closed` rules that out."""
    if cause is None:
        return Verdict(None)
    failures = counts.failures + 1 if is_failure(cause) else counts.failures
    if failures > counts.max_restarts:
        return Verdict(cause)
    if why_closed:
        return Verdict(cause, remark=f"cannot restart. {why_closed}")
    return Verdict(cause, RestartCounts(counts.restarts + 1, failures, counts.max_restarts))


class RankControls(NamedTuple):
    """How the other nodes' news reaches this node's running ranks, and theirs the nodes."""

    is_failing: Callable[[], bool]
    call_off: Callable[[], object]  # lets those that wait in `init()` give up
    end: Callable[[], None]


class Nodes(Protocol):
    """The job's nodes, one or several, as the agent of one of them sees them."""

    def meet(self) -> tuple[Layout, RestartCounts]:
        """Wait until an attempt begins that this node has a part in."""

    def watch(self, ranks: RankControls) -> AbstractContextManager[None]:
        """While the ranks run: tell the others of a failure, and end the ranks after theirs."""

    def conclude(self, report: NodeReport) -> Verdict:
        """Wait until the ranks of the other nodes have ended too."""

    def leave(self, why: str) -> None:
        """Tell the others that this node goes. `why` is the error that ends it, if any."""
