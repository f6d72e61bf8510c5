"""One attempt, as the log tells it: whose ranks must end, and what has ended it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from mlenv.core.wording import listed, name_ranks
from mlenv.job.status import Status
from mlenv.launch.attempts import (
    NodeReport,
    RestartCounts,
    Verdict,
    is_failure,
    judge,
    main_cause,
    node_failure,
)
from mlenv.launch.blame import with_culprits
from mlenv.launch.nodes.events import Answered, Asked, Confirmed, NodeProfile
from mlenv.launch.processes.failure import Failure, Reason

_MAY_BE_A_NODES_FAULT = (Reason.FAILURE, Reason.STALL, Reason.LOST_NODE)


@dataclass
class AttemptState:
    """What the members of one attempt have said so far. Each collection goes by the node's id."""

    id: int
    members: dict[str, NodeProfile]  # in the order of their ranks
    counts: RestartCounts
    left_out: list[str]  # the hosts of the bad nodes that were passed over
    confirmed: dict[str, Confirmed] = field(default_factory=dict)

    # A node's coming or leaving, if nothing had gone wrong before. It ends ranks, whose peers then
    # fail in many ways. None of those failures is the cause.
    membership_change: Failure | None = None
    leavers: dict[str, Failure] = field(default_factory=dict)  # signalled while their ranks ran
    has_leaver_gone: bool = False
    failing: set[str] = field(default_factory=set)

    question: Asked | None = None  # the latest
    answers: dict[str, list[Status]] = field(default_factory=dict)  # to that
    reports_asked_for: int = 0
    stall: Failure | None = None  # that a launcher has found

    reports: dict[str, NodeReport] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)  # their ranks have done all their work
    missing: dict[str, Failure] = field(default_factory=dict)  # gone without a report
    in_doubt: set[str] = field(default_factory=set)  # of those, the ones that may be alive
    verdict: Verdict | None = None

    @property
    def has_begun(self) -> bool:
        return len(self.confirmed) == len(self.members)

    @property
    def is_disturbed(self) -> bool:
        return bool(self.membership_change or self.leavers or self.failing or self.missing)

    @property
    def has_ended(self) -> bool:
        return len(self.reports) + len(self.missing) == len(self.members)

    @property
    def has_failed(self) -> bool:
        cause = self.verdict.cause if self.verdict else None
        return cause is not None and is_failure(cause)

    @property
    def is_last(self) -> bool:
        """Tell whether the job has ended with this attempt."""
        return self.verdict is not None and self.verdict.next_counts is None

    @property
    def has_lost_ranks(self) -> bool:
        """Tell whether ranks have ended before their time, so that no group can form any more."""
        return bool(self.failing or self.missing or self.reports.keys() - self.finished)

    def is_running(self, node: str) -> bool:
        """Tell whether `node` is a member whose ranks have yet to be accounted for."""
        return node in self.members and node not in self.reports and node not in self.missing

    def running(self) -> list[str]:
        return list(filter(self.is_running, self.members))

    def running_store_node(self) -> str | None:
        """Return the node that serves the nodes' store, if its ranks are not accounted for."""
        return next((node for node in self.running() if self.members[node].serves_store), None)

    def must_end(self, node: str) -> bool:
        """Tell whether the ranks of `node` have no hope of finishing.

        A signal to one node is not yet that: its ranks may need all the others to save.
        """
        if node in self.leavers:  # it has what time the sender gives, unless a failure comes
            causes = (report.cause for report in self.reports.values() if report.cause)
            has_crash = any(cause.reason is not Reason.CONSEQUENCE for cause in causes)
            return has_crash or bool(self.missing or self.failing - self.leavers.keys())
        change = self.membership_change
        has_newcomer = change is not None and change.reason is Reason.NODE_CAME
        return bool(self.missing or self.failing or self.has_leaver_gone or has_newcomer)

    def note_signal(self, node: str, cause: Failure) -> None:
        if not self.is_disturbed:
            self.membership_change = cause
        self.leavers[node] = cause

    @property
    def questions(self) -> int:
        return self.question.number if self.question else 0

    def note_question(self, question: Asked) -> None:
        if question.number == self.questions + 1:
            self.question = question
            self.answers = {}
            self.reports_asked_for += question.is_for_report

    def note_answer(self, answer: Answered) -> None:
        if answer.number == self.questions:
            self.answers[answer.node] = answer.statuses

    def note_stall(self, node: str, stall: Failure) -> None:
        self.stall = self.stall or stall
        self.failing.add(node)

    def note_report(self, node: str, report: NodeReport) -> None:
        self.reports[node] = report
        # After a signal to any rank, status 0 may only mean that all have saved and stopped.
        may_have_stopped = report.was_cut_short or bool(self.leavers)
        if report.cause:
            self.failing.add(node)
        elif report.ran_to_end or not may_have_stopped:
            self.finished.add(node)

    def cause(self) -> Failure | None:
        """Return the best explanation so far of why the attempt does not finish."""
        if self.membership_change:
            return self.membership_change
        causes = [report.cause for report in self.reports.values() if report.cause]
        cause = main_cause([*causes, *self.missing.values(), *self.leavers.values()])
        notes = [note for report in self.reports.values() for note in report.notes]
        return with_culprits(cause, notes)

    def decide(self, why_closed: str) -> Verdict:
        """Return the verdict, once the attempt has ended."""
        if len(self.finished) == len(self.members):
            verdict = Verdict(None)
        elif self.finished and len(self.finished) + len(self.in_doubt) == len(self.members):
            why = "The other nodes have finished, so the job may have too."
            verdict = judge(self.loss_of(self.in_doubt), self.counts, why)
        else:
            verdict = judge(self.cause(), self.counts, why_closed)
        return self.completed(verdict)

    def completed(self, verdict: Verdict) -> Verdict:
        """Add where the cause lies, and whether the ranks had been told to stop."""
        node = self._node_of(verdict.cause) if verdict.cause else None
        stop_reasons = (report.stop_reason for report in self.reports.values())
        return replace(
            verdict,
            host=node.host if node else "",
            stop_reason=next(filter(None, stop_reasons), ""),
        )

    def node_at_fault(self, cause: Failure | None) -> NodeProfile | None:
        """Return the node to hold `cause` against, if it points at one and not at the script."""
        if cause is None or cause.reason not in _MAY_BE_A_NODES_FAULT or cause.has_waited:
            return None
        errors = [report.cause.summary for report in self.reports.values() if report.cause]
        if cause.summary and errors.count(cause.summary) > 1:
            return None  # other nodes have raised the same, and this one was only the first
        return self._node_of(cause)

    def _node_of(self, cause: Failure) -> NodeProfile | None:
        """Return the node that has all the ranks at fault."""
        at_fault = set(cause.ranks_at_fault)
        for node, ranks in self._ranks_by_node().items():
            if at_fault and at_fault.issubset(ranks):
                return self.members[node]
        return None

    def _ranks_by_node(self) -> dict[str, range]:
        ranks = {}
        first = 0
        for node, profile in self.members.items():
            ranks[node] = range(first, first + profile.ranks)
            first += profile.ranks
        return ranks

    def ranks_of(self, nodes: Collection[str]) -> list[int]:
        by_node = self._ranks_by_node()
        return sorted(rank for node in nodes for rank in by_node[node])

    def loss_of(self, nodes: Collection[str], silent_since: float = 0.0) -> Failure:
        """Return the cause for losing `nodes`. The record counts their silence as lost time."""
        text = f"lost {self.name(nodes)}"
        loss = node_failure(Reason.LOST_NODE, text, ranks=self.ranks_of(nodes))
        return replace(loss, time=silent_since)

    def record_keeper(self) -> str:
        """Return the member that writes the job's record.

        That is the store's node, the only one that is sure to see every attempt. If there is none
        or it has died, it is the first that stays.
        """
        present = [node for node in self.members if node not in self.missing]
        serving = [node for node in present if self.members[node].serves_store]
        staying = [node for node in present if node not in self.leavers]
        return (serving or staying or present or list(self.members))[0]

    def name(self, nodes: Collection[str]) -> str:
        """Return `nodes 1-2 (node02, node03)`."""
        numbers = [number for number, node_id in enumerate(self.members) if node_id in nodes]
        hosts = sorted({self.members[node_id].host for node_id in nodes})
        return f"{name_nodes(numbers)} ({listed(hosts)})"


def name_nodes(numbers: Collection[int]) -> str:
    return name_ranks(numbers).replace("rank", "node")
