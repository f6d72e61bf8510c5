"""Asking the other nodes where their ranks are, and answering them. It goes through the log."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from mlenv.core.waiting import poll
from mlenv.job.status import State, Status
from mlenv.launch.nodes import events
from mlenv.launch.nodes.attempt_state import AttemptState
from mlenv.launch.nodes.participant import Participant

_TIME_TO_ANSWER = 2.0
_STEPS_TO_ANSWER = 4  # of the participants, which are slower in a large job


class Surveys:
    """One node's part in them, for one attempt."""

    def __init__(self, node: str, attempt: AttemptState, participant: Participant) -> None:
        self._node = node
        self._attempt = attempt
        self._participant = participant
        self._answered = 0
        self._reports_seen = 0
        self._report_asked_at = -math.inf

    def answer_if_asked(self, statuses: Callable[[], list[Status]]) -> None:
        attempt = self._attempt
        if attempt.reports_asked_for > self._reports_seen:
            self._reports_seen = attempt.reports_asked_for
            self._report_asked_at = time.monotonic()
        number = attempt.questions
        if number > self._answered:
            self._answered = number
            self._participant.post(events.Answered(self._node, attempt.id, number, statuses()))

    def ask(self, unless_asked_within: float | None) -> list[Status] | None:
        """See `Nodes.survey()`."""
        attempt = self._attempt
        is_for_report = unless_asked_within is not None
        if time.monotonic() - self._report_asked_at < (unless_asked_within or 0):
            return None
        question = events.Asked(self._node, attempt.id, attempt.questions + 1, is_for_report)
        reports_before = self._reports_seen
        self._participant.post(question)
        seconds = _TIME_TO_ANSWER + _STEPS_TO_ANSWER * self._participant.pause
        if not poll(lambda: attempt.questions >= question.number, seconds):
            return None  # the store does not answer, so nothing can be said of the others
        is_first = attempt.question == question and attempt.reports_asked_for == reports_before + 1
        if is_for_report and not is_first and attempt.reports_asked_for > reports_before:
            return None
        poll(self._have_all_answered, seconds)
        with self._participant.lock:
            others = [node for node in attempt.members if node != self._node]
            return [status for node in others for status in self._statuses_of(node)]

    def _have_all_answered(self) -> bool:
        with self._participant.lock:
            return self._attempt.answers.keys() >= set(self._attempt.running())

    def _statuses_of(self, node: str) -> list[Status]:
        attempt = self._attempt
        if node in attempt.answers:
            return attempt.answers[node]
        state = State.LEFT if node in attempt.finished else State.SILENT
        host = attempt.members[node].host
        return [Status(rank, host, state=state) for rank in attempt.ranks_of([node])]
