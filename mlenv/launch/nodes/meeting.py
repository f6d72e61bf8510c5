"""What a node does to bring an attempt about: it vets the others, and proposes the members."""

from __future__ import annotations

import dataclasses
import time

from mlenv.launch.nodes import events
from mlenv.launch.nodes.attempt_state import name_nodes
from mlenv.launch.nodes.events import JobEvent, NodeProfile
from mlenv.launch.nodes.job_state import JobPhase, JobState, KnownNode
from mlenv.launch.nodes.one_job import NodeCommand, find_difference
from mlenv.launch.placement import Several


class Meeting:
    """Finds the event that takes the meeting a step further. It appends none itself."""

    def __init__(self, placement: Several, command: NodeCommand) -> None:
        self._placement = placement
        self._command = command
        self._last_call_ends: float | None = None  # while there are enough nodes

    def due_event(self, state: JobState, me: KnownNode) -> JobEvent | None:
        """Return what this node should append now, if anything."""
        candidates = state.candidates()
        if state.why_closed or me not in candidates:
            return None
        if twin := self._later_twin(candidates, me):
            return events.Refused([twin.profile.id], self._why_taken())

        newcomers = [node for node in candidates if not node.is_admitted]
        if len(newcomers) == len(candidates):
            return self._refusal_of_all(candidates) or self._proposal(state)
        if not me.is_admitted:
            return None  # the others will vet this node
        if newcomers:
            return self._vet(newcomers[0].profile, me.profile)
        return self._proposal(state)

    def _refusal_of_all(self, candidates: list[KnownNode]) -> events.Refused | None:
        """Vet the nodes of the first meeting. If they differ, nobody can tell which are right."""
        profiles = [node.profile for node in candidates]
        if len(profiles) < min(profile.min_nodes for profile in profiles):
            return None  # those that are still to come should hear the reason too
        if why := find_difference(profiles):
            return events.Refused([profile.id for profile in profiles], why)
        return None

    def _later_twin(self, candidates: list[KnownNode], me: KnownNode) -> KnownNode | None:
        """Return a later node with this one's number. This one is alive, so that is a duplicate."""
        if self._placement.is_c10d:
            return None
        later = candidates[candidates.index(me) + 1 :]
        return next((node for node in later if node.profile.number == me.profile.number), None)

    def _why_taken(self) -> str:
        place = self._placement
        return (
            f"another mlenv run is node {place.number} of the job at {place.where}. Give each "
            "node its own --node-rank and the same --nnodes, or each job its own port."
        )

    def _vet(self, newcomer: NodeProfile, own: NodeProfile) -> JobEvent:
        # The script may have been edited since the job began, and a restart would read it anew.
        own = dataclasses.replace(own, script_digest=self._command.script_digest())
        if why := find_difference([own, newcomer]):
            return events.Refused([newcomer.id], why)
        return events.Admitted(newcomer.id)

    def _proposal(self, state: JobState) -> events.Proposed | None:
        members = [] if state.phase is JobPhase.RUNNING else self.choose_members(state)
        if len(members) < self._placement.min_nodes:
            self._last_call_ends = None
            return None
        if self._last_call_ends is None:
            self._last_call_ends = time.monotonic() + self._placement.last_call
        is_due = not self._may_more_come(state) or time.monotonic() > self._last_call_ends
        if state.phase is JobPhase.MEETING and is_due:
            return events.Proposed([profile.id for profile in members])
        return None

    def _may_more_come(self, state: JobState) -> bool:
        """Tell whether the last call is worth its time, in which no rank works."""
        # A bad node counts here, since no other is expected in its place.
        available = {profile.id for profile in self._available(state)}
        if len(available) >= self._placement.max_nodes:
            return False
        last = state.attempt
        if last is None or not last.has_failed:
            return True
        # A failure brings no new node, unless one has gone and somebody starts it again.
        return not (self._placement.is_started_together or available.issuperset(last.members))

    def choose_members(self, state: JobState) -> list[NodeProfile]:
        """Return the nodes that an attempt would have now, in the order of their ranks."""
        available = self._available(state)
        # The store's node always takes part: the job cannot go on without it anyway.
        available.sort(key=lambda each: not each.serves_store)
        good = [each for each in available if not state.bad_nodes.is_avoided(each)]
        bad = [each for each in available if state.bad_nodes.is_avoided(each)]
        lacking = max(0, self._placement.min_nodes - len(good))
        return _in_rank_order(good[: self._placement.max_nodes] + bad[:lacking])

    def _available(self, state: JobState) -> list[NodeProfile]:
        profiles = [node.profile for node in state.candidates()]
        return profiles if self._placement.is_c10d else _first_of_each_number(profiles)

    def what_is_lacking(self, state: JobState) -> str:
        """Return a sentence on why no attempt with this node has begun."""
        place = self._placement
        members = self.choose_members(state)
        if state.phase is JobPhase.RUNNING:
            return "The job runs without this node"
        if len(members) >= place.min_nodes:
            return "Not all that came became ready"
        if place.number is None or place.is_elastic:
            came = f"{len(members)} came, and {place.min_nodes} are needed"
            return f"Of the nodes with --rdzv-id {place.run_id or 'none'}, {came}"
        present = {each.number for each in members}
        absent = [number for number in range(place.max_nodes) if number not in present]
        never_came = [number for number in absent if number not in state.given_up]
        return f"Missing: {name_nodes(never_came or absent)}"


def _first_of_each_number(profiles: list[NodeProfile]) -> list[NodeProfile]:
    by_number: dict[int | None, NodeProfile] = {}
    for profile in profiles:
        by_number.setdefault(profile.number, profile)
    return list(by_number.values())


def _in_rank_order(members: list[NodeProfile]) -> list[NodeProfile]:
    """Sort the nodes by their numbers if each has one of its own, and else by their hosts."""
    numbers = {each.number for each in members if each.number is not None}
    if len(numbers) == len(members):
        return sorted(members, key=lambda each: each.number or 0)
    return sorted(members, key=lambda each: each.host)
