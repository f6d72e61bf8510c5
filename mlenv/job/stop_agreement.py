"""How linked ranks agree on the step to stop at, with no message until one of them asks to.

Ranks may be many steps apart. So the coordinator pauses them, and collects the last step that each
has asked about. All stop at the first step after the highest. A rank's monitor answers even during
a collective. If one cannot, the others resume, and the coordinator tries again once it has.
"""

from __future__ import annotations

import math
import threading
from time import monotonic
from typing import NamedTuple

from mlenv.core.log import debug
from mlenv.core.waiting import Deadline, Overdue, wait_until
from mlenv.errors import RendezvousError
from mlenv.job.channels import AwaitedAnswers, Downlinks, Uplink
from mlenv.job.messages import Pause, Reached, Resume, StopAfter, StopRequest
from mlenv.job.stop_requests import START, Position, requests

_TIME_TO_COLLECT_STEPS = 2.0
_LONGEST_PAUSE = 1800.0  # as torch's for a collective
_BEFORE_ALL: Position = (0, -math.inf)


class _Paused(NamedTuple):
    by: int  # the coordinator
    after: Position


class Agreement:
    """A rank's side. The program's thread calls `reason()`, and the monitor's `hear()`."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._decision: StopAfter | None = None
        self._paused: _Paused | None = None
        self._told: int | None = None  # the coordinator that has this rank's request
        self._expects_pause_until = 0.0
        self._news = threading.Event()

    def reason(self) -> str | None:
        """Return why to stop, if the latest step is the one."""
        if self._paused is None and self._decision is None and requests.requested is None:
            return None
        self.send_request()
        self._wait_out_pause()
        if decision := self._decision:
            is_past = requests.steps.position > (decision.lap, decision.step)
            return decision.reason if is_past else None
        if requests.requested is None or self._uplink.coordinators:
            return None
        return f"{requests.requested} on rank {self._uplink.member.rank}"  # nobody is left to ask

    def _wait_out_pause(self) -> None:
        def is_over(seconds: float) -> bool:
            if self._decision is not None or not self._must_wait():
                return True
            self._news.wait(seconds)
            self._news.clear()
            return False

        try:
            wait_until(is_over, Deadline(_LONGEST_PAUSE))
        except Overdue:
            raise RendezvousError(
                "The master has stopped answering while the ranks agree on where to stop. "
                "See its output."
            ) from None

    def _must_wait(self) -> bool:
        coordinators = self._uplink.coordinators
        paused = self._paused
        if paused and paused.by in coordinators:
            return requests.steps.position > paused.after
        return bool(coordinators) and monotonic() < self._expects_pause_until

    def send_request(self) -> None:
        """Pass on this rank's request, once to each coordinator that comes to decide.

        The next `reason()` then waits a moment for the pause, so that the stop is soon.
        """
        if requests.requested is None or self._decision is not None:
            return
        coordinator = next(iter(self._uplink.coordinators), None)
        if coordinator != self._told:
            self._told = coordinator
            self._expects_pause_until = monotonic() + _TIME_TO_COLLECT_STEPS
            self._uplink.send(StopRequest(requests.requested))

    def hear(self, coordinator: int, message: Pause | Resume | StopAfter) -> None:
        match message:
            case Pause():
                # Paused before the step is read, so that no later call can slip through.
                self._paused = _Paused(coordinator, _BEFORE_ALL)
                position = requests.steps.position
                self._paused = _Paused(coordinator, position)
                self._uplink.send(Reached(message.number, *position), coordinator)
            case StopAfter():
                self._decision = self._decision or message
            case Resume():
                self._paused = None
        self._expects_pause_until = 0.0
        self._news.set()

    def describe(self) -> str:
        """Return how far this rank has come, once a stop is agreed."""
        if self._decision is None:
            return ""
        lap, step = requests.steps.position
        progress = f"step {step}" if lap else f"call {step}"
        return f"stopped at {progress}" if requests.reason else f"only reached {progress}"


class Decisions:
    """The coordinator's side. Ranks that have gone do not count."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._reason: str | None = None
        self._pauses = 0
        self._awaited: AwaitedAnswers | None = None  # to the latest pause
        self._highest = START  # of those answers
        self._resumes_at: float | None = None  # while the ranks are paused
        self._is_decided = False

    def hear(self, rank: int, message: StopRequest | Reached) -> None:
        if isinstance(message, StopRequest):
            self._reason = self._reason or f"{message.reason} on rank {rank}"
        elif self._awaited and message.pause == self._pauses:
            self._awaited.note_answer(rank)
            self._highest = max(self._highest, (message.lap, message.step))

    def tick(self) -> None:
        if self._reason is None or self._is_decided:
            return
        have_all_answered = self._awaited is None or self._awaited.have_all_come()
        if self._resumes_at is None:
            if have_all_answered:
                self._pause()
        elif have_all_answered:
            debug("the ranks agree to stop after step %s", self._highest[1])
            self._is_decided = True
            self._ranks.broadcast(StopAfter(*self._highest, self._reason))
        elif self._ranks.clock.now >= self._resumes_at:
            debug("a rank has not told its step, so the others go on")
            self._resumes_at = None
            self._ranks.broadcast(Resume())

    def _pause(self) -> None:
        """Each pause may last longer than the one before."""
        debug("a rank has asked to stop, so all are asked for their step")
        self._pauses += 1
        self._awaited = AwaitedAnswers(self._ranks)
        self._highest = START
        self._resumes_at = self._ranks.clock.now + _TIME_TO_COLLECT_STEPS * self._pauses
        self._ranks.broadcast(Pause(self._pauses))
