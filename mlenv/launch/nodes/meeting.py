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

_LAST_CALL = 30.0  # as in torch's rendezvous


class Meeting:
    def __init__(self, placement: Several, command: NodeCommand) -> None:
        self._placement = placement
        self._command = command
        self.last_call = placement.torch_settings.get("last_call_timeout", _LAST_CALL)
        self._last_call_ends: float | None = None  # while there are enough nodes

    def due_event(self, state: JobState, me: KnownNode) -> JobEvent | None:
        """Return what this node should append now, if anything."""
        candidates = state.candidates()
        if state.why_closed or me not in candidates:
            return None
        if twin := self._later_twin(candidates, me):
            return events.Refused([twin.profile.token], self._why_taken())

        if me.is_admitted:
            newcomers = [node for node in candidates if not node.is_admitted]
            if newcomers:
                return self._vet(newcomers[0].profile, me.profile)
        elif any(node.is_admitted for node in candidates):
            return None  # they will vet this node
        elif len(candidates) >= min(node.profile.min_nodes for node in candidates):
            # At the first meeting nobody can tell which side is right.
            profiles = [node.profile for node in candidates]
            if why := find_difference(profiles):
                return events.Refused([profile.token for profile in profiles], why)
        return self._proposal(state)

    def _later_twin(self, candidates: list[KnownNode], me: KnownNode) -> KnownNode | None:
        """Return a node that came with this one's number. It would have replaced a dead one."""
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
            return events.Refused([newcomer.token], why)
        return events.Admitted(newcomer.token)

    def _proposal(self, state: JobState) -> events.Proposed | None:
        members = [] if state.phase is JobPhase.RUNNING else self.choose_members(state)
        if len(members) < self._placement.min_nodes:
            self._last_call_ends = None
            return None
        if self._last_call_ends is None:
            self._last_call_ends = time.monotonic() + self.last_call
        is_due = (
            len(members) == self._placement.max_nodes or time.monotonic() > self._last_call_ends
        )
        if state.phase is JobPhase.MEETING and is_due:
            return events.Proposed([profile.token for profile in members])
        return None

    def choose_members(self, state: JobState) -> list[NodeProfile]:
        """Return the nodes that an attempt would have now, in the order of their ranks."""
        profiles = [node.profile for node in state.candidates()]
        if not self._placement.is_c10d:
            profiles = list({each.number: each for each in reversed(profiles)}.values())
        # As a spare, the store's node would give up at some time, and take the store along.
        profiles.sort(key=lambda each: not each.serves_store)
        members = profiles[: self._placement.max_nodes]
        if len({each.number for each in members} - {None}) == len(members):
            return sorted(members, key=lambda each: each.number or 0)
        return sorted(members, key=lambda each: each.host)

    def what_is_lacking(self, state: JobState) -> str:
        """Return a sentence on why no attempt with this node has begun."""
        place, members = self._placement, self.choose_members(state)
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
