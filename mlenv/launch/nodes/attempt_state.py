"""One attempt, as the log tells it: whose ranks must end, and what has ended it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from mlenv.core.wording import listed, name_ranks
from mlenv.launch.attempts import (
    NodeReport,
    RestartCounts,
    Verdict,
    judge,
    main_cause,
    node_failure,
)
from mlenv.launch.nodes.events import Confirmed, NodeProfile
from mlenv.launch.processes.failure import Failure, Reason


@dataclass
class AttemptState:
    """What the members of one attempt have said so far. Each collection goes by the node's id."""

    id: int
    members: dict[str, NodeProfile]  # in the order of their ranks
    counts: RestartCounts
    confirmed: dict[str, Confirmed] = field(default_factory=dict)

    # A node's coming or leaving, if nothing had gone wrong before. It ends ranks, whose peers then
    # fail in many ways. None of those failures is the cause.
    change: Failure | None = None
    leavers: dict[str, Failure] = field(default_factory=dict)  # signalled while their ranks ran
    has_leaver_gone: bool = False
    failing: set[str] = field(default_factory=set)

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
        return bool(self.change or self.leavers or self.failing or self.missing)

    @property
    def has_ended(self) -> bool:
        return len(self.reports) + len(self.missing) == len(self.members)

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
        has_newcomer = self.change is not None and self.change.reason is Reason.NODE_CAME
        return bool(self.missing or self.failing or self.has_leaver_gone or has_newcomer)

    def note_signal(self, node: str, cause: Failure) -> None:
        if not self.is_disturbed:
            self.change = cause
        self.leavers[node] = cause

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
        if self.change:
            return self.change
        causes = [report.cause for report in self.reports.values() if report.cause]
        return main_cause([*causes, *self.missing.values(), *self.leavers.values()])

    def decide(self, why_closed: str) -> Verdict:
        """Return the verdict, once the attempt has ended."""
        if len(self.finished) == len(self.members):
            return Verdict(None)
        if self.finished and len(self.finished) + len(self.in_doubt) == len(self.members):
            why = "The other nodes have finished, so the job may have too."
            return judge(self.loss_of(self.in_doubt), self.counts, why)
        return judge(self.cause(), self.counts, why_closed)

    def loss_of(self, nodes: Collection[str]) -> Failure:
        return node_failure(Reason.LOST_NODE, f"lost {self.name(nodes)}")

    def name(self, nodes: Collection[str]) -> str:
        """Return `nodes 1-2 (node02, node03)`."""
        numbers = [number for number, node_id in enumerate(self.members) if node_id in nodes]
        hosts = sorted({self.members[node_id].host for node_id in nodes})
        return f"{name_nodes(numbers)} ({listed(hosts)})"


def name_nodes(numbers: Collection[int]) -> str:
    return name_ranks(numbers).replace("rank", "node")
