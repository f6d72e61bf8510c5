"""How ranks that may be many steps apart agree on the step at which `should_stop()` turns true.

On a request the coordinator pauses every rank, and collects the last step that each has asked
about. All stop at the first step after the highest. A rank's monitor answers even during a
collective. If one cannot, the others resume, and the coordinator tries again once it has caught up.
"""

from __future__ import annotations

import math
import threading
import time

from mlenv.errors import RendezvousError
from mlenv.runtime.channels import Downlinks, Uplink
from mlenv.runtime.messages import Pause, Reached, Resume, StopAfter, StopRequest
from mlenv.runtime.stop_requests import START, Position, requests

_TIME_TO_COUNT = 2.0
_LONGEST_PAUSE = 1800.0  # as torch's for a collective


class Agreement:
    """A rank's side."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._decision: StopAfter | None = None
        self._paused: tuple[int, Position] | None = None  # by whom, and after which step
        self._told: int | None = None  # the coordinator that has this rank's request
        self._expects_pause_until = 0.0
        self._news = threading.Event()

    def reason(self) -> str | None:
        """Return why to stop, if the latest step is the one."""
        if self._paused is None and self._decision is None and requests.requested is None:
            return None
        self.send_request()
        began = time.monotonic()
        while self._decision is None and self._must_wait():
            if time.monotonic() > began + _LONGEST_PAUSE:
                raise RendezvousError(
                    "The master has stopped answering while the ranks agree on where to stop. "
                    "See its output."
                )
            self._news.wait(0.05)
            self._news.clear()
        if decision := self._decision:
            return (
                decision.reason if requests.steps.position > (decision.lap, decision.step) else None
            )
        if requests.requested is None or self._uplink.coordinators:
            return None
        return f"{requests.requested} on rank {self._uplink.hello.rank}"  # nobody is left to ask

    def _must_wait(self) -> bool:
        coordinators = self._uplink.coordinators
        if (paused := self._paused) and paused[0] in coordinators:
            return requests.steps.position > paused[1]
        return bool(coordinators) and time.monotonic() < self._expects_pause_until

    def send_request(self) -> None:
        """The next call then waits a moment for the coordinator, so that the stop is soon."""
        coordinator = next(iter(self._uplink.coordinators), None)
        if requests.requested is not None and coordinator != self._told and not self._decision:
            self._expects_pause_until, self._told = time.monotonic() + _TIME_TO_COUNT, coordinator
            self._uplink.send(StopRequest(requests.requested))

    def hear(self, coordinator: int, message: Pause | Resume | StopAfter) -> None:
        if isinstance(message, Pause):
            # Paused before the step is read, so that no later call can slip through.
            self._paused = coordinator, (0, -math.inf)
            self._paused = coordinator, (position := requests.steps.position)
            self._uplink.send(Reached(message.round, *position), coordinator)
        elif isinstance(message, StopAfter):
            self._decision = self._decision or message
        else:
            self._paused = None
        self._expects_pause_until = 0.0
        self._news.set()

    def describe(self) -> str:
        lap, step = requests.steps.position
        if self._decision is None:
            return ""
        progress = f"step {step}" if lap else f"call {step}"
        return f"stopped at {progress}" if requests.reason else f"only reached {progress}"


class Decisions:
    """The coordinator's side. Ranks that have gone do not count."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._reason: str | None = None
        self._round, self._reached = 0, dict[int, Position]()
        self._closes_at: float | None = None  # of the round, while the ranks are paused
        self._is_decided = False

    def hear(self, rank: int, message: StopRequest | Reached) -> None:
        if isinstance(message, StopRequest):
            self._reason = self._reason or f"{message.reason} on rank {rank}"
        elif message.round == self._round:
            self._reached[rank] = message.lap, message.step

    def tick(self) -> None:
        ranks = self._ranks
        if self._reason is None or self._is_decided:
            return
        have_all_answered = len(self._reached.keys() | ranks.gone.keys()) == ranks.size
        if self._closes_at is None:
            if have_all_answered or not self._round:
                self._round, self._reached = self._round + 1, {}
                self._closes_at = ranks.clock.now + _TIME_TO_COUNT * self._round
                ranks.broadcast(Pause(self._round))
        elif have_all_answered:
            self._is_decided = True
            ranks.broadcast(StopAfter(*max(self._reached.values(), default=START), self._reason))
        elif ranks.clock.now >= self._closes_at:
            self._closes_at = None
            ranks.broadcast(Resume())
