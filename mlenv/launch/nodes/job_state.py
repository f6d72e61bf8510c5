"""The job's state, which follows from the log's events alone: no clock, no store and no torch.

An event may come too late to matter, since its node wrote it on older news. It changes nothing.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from mlenv.launch.attempts import RestartCounts, node_failure
from mlenv.launch.nodes import events
from mlenv.launch.nodes.attempt_state import AttemptState
from mlenv.launch.nodes.bad_nodes import BadNodes
from mlenv.launch.nodes.events import JobEvent, NodeProfile
from mlenv.launch.processes import system
from mlenv.launch.processes.failure import Reason


class JobPhase(enum.Enum):
    MEETING = "the nodes wait until enough have come"
    CONFIRMING = "the members of a proposed attempt show that they are still there"
    RUNNING = "the ranks of some member have yet to end"
    OVER = "no attempt runs, and none will"


@dataclass(eq=False)
class KnownNode:
    """A node that has joined, and has neither left nor been lost."""

    profile: NodeProfile
    is_admitted: bool = False  # it was found to belong to this job
    is_signalled: bool = False
    refusal: str = ""


class JobState:
    """Who is there and what runs. Every node has its own copy, and `apply()` keeps them equal."""

    def __init__(self) -> None:
        self.phase = JobPhase.MEETING
        self.nodes: dict[str, KnownNode] = {}  # those that are there, in the order of their coming
        self.attempt: AttemptState | None = None  # the last that was proposed
        self.why_closed = ""
        self.given_up: set[int | None] = set()  # the numbers of nodes that left with an error
        self.bad_nodes = BadNodes()
        # From the first attempt on.
        self.run_id = ""
        self.began = 0.0
        self._counts = RestartCounts(0, 0, 0)

    def candidates(self) -> list[KnownNode]:
        """Return the nodes that could take part in the next attempt."""
        return [node for node in self.nodes.values() if not (node.is_signalled or node.refusal)]

    def running_attempt(self) -> AttemptState | None:
        return self.attempt if self.phase is JobPhase.RUNNING else None

    def attempt_without(self, node_id: str) -> AttemptState | None:
        """Return the attempt that runs, or has ended the job, while this node is a spare."""
        node = self.nodes.get(node_id)
        attempt = self.attempt
        if node is None or not node.is_admitted or node.refusal:
            return None
        if attempt is None or node_id in attempt.members:
            return None
        return attempt if self.phase is JobPhase.RUNNING or attempt.is_last else None

    def apply(self, event: JobEvent) -> None:
        match event:
            case events.Joined(profile):
                self.nodes[profile.id] = KnownNode(profile)
            case events.Admitted(node_id) if node_id in self.nodes:
                self._admit(self.nodes[node_id])
            case events.Refused(node_ids, why):
                self._refuse(node_ids, why)
            case events.Proposed(members) if self.phase is JobPhase.MEETING:
                self._propose(members)
            case events.Confirmed() if self.phase is JobPhase.CONFIRMING:
                self._confirm(event)
            case (
                events.Failing()
                | events.Ended()
                | events.Asked()
                | events.Answered()
                | events.Stalled()
            ):
                self._note_news(event)
            case events.Signalled(node_id, number) if node_id in self.nodes:
                self._note_signal(self.nodes[node_id], number)
            case events.Left(node_id, why) if node_id in self.nodes:
                self._note_leaving(self.nodes.pop(node_id), why)
            case events.Lost(node_id) if node_id in self.nodes:
                self._note_loss(self.nodes.pop(node_id), event)
            case events.Closed(why):
                self._close(why)
        self._conclude_if_ended()

    def _admit(self, node: KnownNode) -> None:
        node.is_admitted = True
        attempt = self.attempt
        if attempt is None or len(attempt.members) >= node.profile.max_nodes or self.why_closed:
            return
        if self.bad_nodes.is_avoided(node.profile):
            return
        if self.phase is JobPhase.CONFIRMING:
            self.phase = JobPhase.MEETING
        elif self.phase is JobPhase.RUNNING and not (attempt.is_disturbed or attempt.reports):
            text = f"another node has come ({node.profile.host})"
            attempt.membership_change = node_failure(Reason.NODE_CAME, text)

    def _refuse(self, node_ids: list[str], why: str) -> None:
        for node_id in self.nodes.keys() & node_ids:
            self.nodes[node_id].refusal = why
            self._withdraw(node_id)
        if not self.candidates():
            self._close(why)

    def _propose(self, node_ids: list[str]) -> None:
        members = {node_id: self.nodes[node_id].profile for node_id in node_ids}
        for node_id in node_ids:
            self.nodes[node_id].is_admitted = True
        max_restarts = max(profile.max_restarts for profile in members.values())
        attempt_id = self.attempt.id + 1 if self.attempt else 0
        counts = self._counts._replace(max_restarts=max_restarts)
        others = (node.profile for node in self.candidates() if node.profile.id not in members)
        left_out = [profile.host for profile in others if self.bad_nodes.is_avoided(profile)]
        self.attempt = AttemptState(attempt_id, members, counts, left_out)
        self.phase = JobPhase.CONFIRMING

    def _confirm(self, event: events.Confirmed) -> None:
        attempt = self.attempt
        if attempt is None or attempt.id != event.attempt:
            return
        attempt.confirmed[event.node] = event
        if attempt.has_begun:
            self.phase = JobPhase.RUNNING
            self.run_id = self.run_id or next(iter(attempt.members.values())).run_id
            self.began = self.began or event.time

    def _note_news(self, event: events.OfRunningRanks) -> None:
        attempt = self.running_attempt()
        if attempt is None or attempt.id != event.attempt or not attempt.is_running(event.node):
            return
        match event:
            case events.Ended():
                attempt.note_report(event.node, event.report)
            case events.Failing():
                attempt.failing.add(event.node)
            case events.Asked():
                attempt.note_question(event)
            case events.Answered():
                attempt.note_answer(event)
            case events.Stalled():
                attempt.note_stall(event.node, event.stall)

    def _note_signal(self, node: KnownNode, number: int) -> None:
        node.is_signalled = True
        profile = node.profile
        text = f"mlenv run on {profile.host} got {system.signal_name(number)}"
        attempt = self.running_attempt()
        if attempt and attempt.is_running(profile.id):
            attempt.note_signal(profile.id, node_failure(Reason.NODE_LEFT, text, 128 + number))
        if profile.serves_store:
            self._close(f"The {text}, and it serves the nodes' store.")
        elif self._is_needed(node) and (self.run_id or not profile.can_be_replaced):
            self._close(f"The {text}, and the job needs all {profile.max_nodes} nodes.")
        self._withdraw(profile.id)

    def _note_leaving(self, node: KnownNode, why: str) -> None:
        profile = node.profile
        text = f"mlenv run on {profile.host} has ended"
        if why:
            text += f": {why.removesuffix('.')}"
            self.given_up.add(profile.number)
        if node.is_signalled:
            self.bad_nodes.forgive(profile)  # whoever starts it again may have repaired it
        if attempt := self.running_attempt():
            if attempt.is_running(profile.id):
                ranks = attempt.ranks_of([profile.id])
                attempt.missing[profile.id] = node_failure(Reason.FAILURE, text, ranks=ranks)
            elif profile.id in attempt.leavers and profile.id not in attempt.finished:
                attempt.has_leaver_gone = True
        if profile.serves_store or (self._is_needed(node) and not profile.can_be_replaced):
            self._close(f"The {text}.")
        self._withdraw(profile.id)

    def _note_loss(self, node: KnownNode, event: events.Lost) -> None:
        profile = node.profile
        attempt = self.running_attempt()
        if attempt and attempt.is_running(profile.id):
            attempt.missing[profile.id] = attempt.loss_of([profile.id], event.silent_since)
            if not event.is_dead:
                attempt.in_doubt.add(profile.id)
        if self._is_needed(node) and not profile.can_be_replaced:
            self._close(
                f"The mlenv run on {profile.host} is lost, and nothing will start it again."
            )
        self._withdraw(profile.id)

    def _is_needed(self, node: KnownNode) -> bool:
        """Tell whether the job has a fixed number of nodes, and this is one of them."""
        is_spare = self.attempt is not None and node.profile.id not in self.attempt.members
        return node.profile.min_nodes == node.profile.max_nodes and not (is_spare or node.refusal)

    def _withdraw(self, node_id: str) -> None:
        """Call off a proposal that counts on this node. No rank has started, so that is free."""
        if self.phase is JobPhase.CONFIRMING and self.attempt and node_id in self.attempt.members:
            self.phase = JobPhase.MEETING

    def _close(self, why: str) -> None:
        self.why_closed = self.why_closed or why
        if self.phase is not JobPhase.RUNNING:
            self.phase = JobPhase.OVER

    def _conclude_if_ended(self) -> None:
        attempt = self.running_attempt()
        if attempt is None or not attempt.has_ended:
            return
        verdict = attempt.decide(self.why_closed)
        at_fault = attempt.node_at_fault(verdict.cause)
        self.bad_nodes.note_attempt(attempt, at_fault)
        is_node_bad = at_fault is not None and self.bad_nodes.is_bad(at_fault)
        attempt.verdict = replace(verdict, is_node_bad=is_node_bad)
        if attempt.verdict.next_counts:
            self._counts = attempt.verdict.next_counts
            self.phase = JobPhase.MEETING
        else:
            self.why_closed = self.why_closed or "The job has ended."
            self.phase = JobPhase.OVER
