"""How ranks that may be many calls apart agree on the call of `should_stop()` that turns true.

On a request the leader pauses every rank and collects their counts of calls. All stop at the
highest plus one, which none has passed. A rank's monitor answers even during a collective. If one
cannot, the others resume, and the leader tries again once it has caught up.
"""

from __future__ import annotations

import math
import threading
import time

from mlenv.errors import RendezvousError
from mlenv.runtime.messages import Count, Goodbye, Pause, Resume, StopAt, StopRequest
from mlenv.runtime.monitor import Coordinator, Monitor

_TIME_TO_COUNT = 2.0
_LONGEST_PAUSE = 1800.0  # as torch's for a collective


class Agreement:
    """A rank's side. Calls from number `gate` on go through `has_come`."""

    def __init__(self, monitor: Monitor) -> None:
        self.calls, self.gate = 0, math.inf
        self.decision: StopAt | None = None
        self._monitor = monitor
        self._unsent: list[str] = []
        self._paused_after: int | None = None  # the count that the leader was given
        self._expects_pause_until = 0.0
        self._news = threading.Event()

    def request(self, reason: str) -> None:
        """Takes no lock. The next call waits a moment for the leader, so that the stop is soon."""
        self._unsent.append(reason)
        self._expects_pause_until, self.gate = time.monotonic() + _TIME_TO_COUNT, 0
        self._monitor.wake()

    def has_come(self) -> bool:
        began = time.monotonic()
        while self.decision is None and self._must_wait():
            if time.monotonic() > began + _LONGEST_PAUSE:
                meeting = self._monitor.meeting
                raise RendezvousError(
                    f"Rank {meeting.leader} on {meeting.leader_place} has stopped answering while "
                    "the ranks agree on where to stop. See its output."
                )
            self._news.wait(0.05)
            self._news.clear()
        return self.decision is not None and self.calls >= self.decision.call

    def _must_wait(self) -> bool:
        if self._paused_after is not None:
            return self.calls > self._paused_after
        return time.monotonic() < self._expects_pause_until and not self._monitor.leaders_goodbye

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, Pause):
            # The gate closes before the count is read, so no later call can slip through.
            self._paused_after, self.gate = 0, 0
            self._paused_after = calls = self.calls
            self._monitor.send(Count(message.round, calls))
        elif isinstance(message, StopAt):
            self.decision = message
        elif isinstance(message, Resume | Goodbye):
            self._paused_after, self._expects_pause_until = None, 0.0
        else:
            return
        self._news.set()

    def tick(self) -> None:
        while self._unsent:
            self._monitor.send(StopRequest(self._unsent.pop(0)))


class Decisions:
    """The leader's side."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._reason: str | None = None
        self._round, self._counts = 0, dict[int, int]()
        self._closes_at: float | None = None  # of the round, while the ranks are paused
        self._is_decided = False

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, StopRequest):
            self._reason = self._reason or f"{message.reason} on rank {rank}"
        elif isinstance(message, Count) and message.round == self._round:
            self._counts[rank] = message.calls

    def tick(self) -> None:
        coordinator = self._coordinator
        if self._reason is None or self._is_decided:
            return
        have_all_answered = len(self._counts) == coordinator.size
        if coordinator.gone:
            # It has made all its calls, and each was false. So must the others' be.
            self._is_decided = True
            coordinator.broadcast(Resume())
        elif self._closes_at is None:
            is_ready = (
                have_all_answered if self._round else len(coordinator.hellos) == coordinator.size
            )
            if is_ready:
                self._round, self._counts = self._round + 1, {}
                self._closes_at = time.monotonic() + _TIME_TO_COUNT * self._round
                coordinator.broadcast(Pause(self._round))
        elif have_all_answered:
            self._is_decided = True
            coordinator.broadcast(StopAt(max(self._counts.values()) + 1, self._reason))
        elif time.monotonic() >= self._closes_at:
            self._closes_at = None
            coordinator.broadcast(Resume())
