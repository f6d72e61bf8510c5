"""How an attempt ends, and what follows. An attempt is one start of the ranks of all nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mlenv.job.status import Status
from mlenv.job.whereabouts import Note
from mlenv.launch.processes.failure import Failure, Reason, cause_first
from mlenv.launch.processes.layout import Layout


class Interrupted(Exception):
    """A signal to end has come while the nodes meet."""


class JobOver(Exception):
    """The job has ended while this node waited as a spare."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__()
        self.verdict = verdict


class RestartCounts(NamedTuple):
    restarts: int  # for any reason; the ranks' restart count
    failures: int
    max_restarts: int  # how many failures are met with a restart


@dataclass(frozen=True)
class Attempt:
    """An attempt that is about to begin, as one of its nodes sees it."""

    layout: Layout
    counts: RestartCounts
    hosts: list[str]  # by node
    job_began: float  # the Unix time of the first attempt's start, the same on all nodes
    left_out: Sequence[str] = ()  # the hosts of bad nodes, which are there but have no part

    @property
    def number(self) -> int:
        """Return its number as users see it, from 1."""
        return self.counts.restarts + 1


_FREE_OF_CHARGE = (Reason.EARLY_WARNING, Reason.NODE_LEFT, Reason.NODE_CAME)


def is_failure(cause: Failure) -> bool:
    """Tell whether something has gone wrong. Only then does a restart count against the limit."""
    return cause.reason not in _FREE_OF_CHARGE


def exit_status(cause: Failure) -> int:
    """Return the status for a job that ends with this, as a shell would give it."""
    return 128 + cause.killed_by if cause.killed_by else cause.status


def node_failure(reason: Reason, text: str, status: int = 1, ranks: Iterable[int] = ()) -> Failure:
    """Return a cause that is no rank's. It has no time, so it outranks a rank's of that reason."""
    return Failure(reason, time=0.0, status=status, text=text, ranks_at_fault=list(ranks))


def main_cause(causes: Iterable[Failure | None]) -> Failure | None:
    """Return the one that explains the others."""
    ordered = cause_first(cause for cause in causes if cause)
    if not ordered:
        return None
    first = ordered[0]
    if first.reason is Reason.STALL:
        return next((each for each in ordered if _has_led_to_stall(each, first)), first)
    return first


def _has_led_to_stall(crash: Failure, stall: Failure) -> bool:
    """Tell whether the others have waited for a rank that had raised, and was stuck in its exit."""
    has_raised = crash.reason is Reason.FAILURE and bool(crash.summary)
    is_awaited = any(rank in stall.ranks_at_fault for rank in crash.ranks_at_fault)
    return has_raised and is_awaited and crash.time < stall.time


@dataclass(frozen=True)
class NodeReport:
    """How one node's ranks have ended."""

    cause: Failure | None
    was_cut_short: bool = False  # they were told to end for another node's sake
    ran_to_end: bool = False  # see `Outcome`
    stop_reason: str = ""  # the same
    notes: Sequence[Note] = ()  # the same


@dataclass(frozen=True)
class Verdict:
    """How an attempt has ended for the whole job."""

    cause: Failure | None  # None if the job has finished
    next_counts: RestartCounts | None = None  # None if no attempt follows
    remark: str = ""  # for the user, where the cause does not tell why none follows
    stop_reason: str = ""  # why `should_stop()` had told the ranks to stop, if it had
    host: str = ""  # of the ranks at fault, if they are all on one node
    is_node_bad: bool = False  # that node was at fault in the attempt before too


def judge(cause: Failure | None, counts: RestartCounts, why_closed: str = "") -> Verdict:
    """Decide whether another attempt follows. `why_closed` rules that out."""
    if cause is None:
        return Verdict(None)
    failures = counts.failures + 1 if is_failure(cause) else counts.failures
    if failures > counts.max_restarts:
        return Verdict(cause)
    if cause.reason is Reason.INCURABLE:
        return Verdict(cause, remark="not restarting, since the ranks would meet the same error.")
    if why_closed:
        return Verdict(cause, remark=f"cannot restart. {why_closed}")
    return Verdict(cause, RestartCounts(counts.restarts + 1, failures, counts.max_restarts))


class RankControls(NamedTuple):
    """How the other nodes' news reaches this node's running ranks, and theirs the nodes."""

    is_failing: Callable[[], bool]
    call_off: Callable[[], object]  # lets those that wait in `init()` give up
    end: Callable[[bool], None]  # takes whether that is planned
    end_at_limit: Callable[[Failure], None]
    statuses: Callable[[], list[Status]]


class Nodes(Protocol):
    """The job's nodes, one or several, as the agent of one of them sees them."""

    def meet(self) -> Attempt:
        """Wait until an attempt begins that this node has a part in.

        Raises:
            Interrupted: a signal has come first.
            JobOver: the other nodes have ended the job without this one.
            MlenvError: the nodes cannot meet.
        """

    def follow_others(self, ranks: RankControls) -> AbstractContextManager[None]:
        """While the ranks run: tell the others of a failure, and end the ranks after theirs."""

    def survey(self, unless_asked_within: float | None = None) -> list[Status] | None:
        """While the ranks run: return where those of the other nodes are.

        With `unless_asked_within` it is for a report, which is to come once. Then return None if
        another node has asked for one within so many seconds.
        """

    def declare_stall(self, stall: Failure) -> None:
        """Have the other nodes end their ranks at the stall limit."""

    def conclude(self, report: NodeReport) -> Verdict:
        """Wait until the ranks of the other nodes have ended too."""

    def leave(self, why: str) -> None:
        """Tell the others that this node goes. `why` is the error that ends it, if any."""

    def keeps_record(self) -> bool:
        """Tell whether this node, which has run ranks, is the one that writes the record."""

    def speaks_for_itself(self) -> bool:
        """Tell whether the user would not learn from the record why this node ends."""
