"""A request to stop, from the signal that makes it to the step that the ranks agree on.

Ranks may be many steps apart. So the coordinator pauses them, and collects the last step that each
has asked about. All stop at the first step after the highest. A rank's monitor answers even during
a collective. If one cannot, the others resume, and the coordinator tries again once it has.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType

from mlenv.core.process import after_fork
from mlenv.errors import RendezvousError
from mlenv.job import shielding, worker_requests
from mlenv.job.messages import Downlinks, Pause, Reached, Resume, StopAfter, StopRequest, Uplink
from mlenv.registry.slurm_job import get_time_left
from mlenv.runtime import hooks

_Handler = Callable[[int, FrameType | None], object] | int | None


# A lap and a step, which only grows. A step below the last one begins a lap. In lap 0 no step has
# been passed, and the calls are counted.
Position = tuple[int, float]
START: Position = (0, 0)


class Steps:
    def __init__(self) -> None:
        self.position = START

    def advance(self, step: int | None) -> bool:
        """Tell whether this call is about another step than the last."""
        lap, last = earlier = self.position
        if step is not None:
            self.position = (lap + (lap == 0 or step < last), step)
        elif lap == 0:
            self.position = (0, last + 1)
        return self.position != earlier


class Requests:
    """This process's own. They outlast `shutdown()`."""

    def __init__(self) -> None:
        self.time_left: float | None = None
        self._earlier: dict[int, _Handler] = {}
        self.forget()

    def forget(self) -> None:
        self.requested: str | None = None
        self.reason: str | None = None  # once `should_stop()` has been true
        self.is_requeued = False
        self.steps = Steps()

    def begin_session(self) -> None:
        """Start afresh, but keep a request that has not yet led to a stop."""
        if self.reason is not None:
            self.forget()
        self.steps = Steps()

    def request(self, reason: str) -> None:
        """Takes no lock, so a signal handler can call it."""
        if self.requested is None:
            self.requested = reason

    def poll(self) -> None:
        """Take up the requests that do not come by themselves."""
        self._check_workers()
        self._check_time()

    def _check_workers(self) -> None:
        if (reason := worker_requests.receive()) is not None:
            self.request(reason)

    def _check_time(self) -> None:
        if (margin := self.time_left) is not None and self.requested is None:
            left = get_time_left()
            if left is not None and left < margin:
                self.request(f"less than {margin:g} s left")

    def listen(self, number: signal.Signals) -> None:
        if number not in self._earlier and not shielding.is_needed_by_parent(number):
            self._earlier[number] = signal.signal(number, self._on_signal)
            shielding.shield_from(number)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.request(signal.Signals(number).name)
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    def stop_listening(self) -> None:
        self.time_left = None
        if threading.current_thread() is threading.main_thread():  # Python allows no other
            for number in list(self._earlier):
                self._restore(number)

    def _restore(self, number: int) -> None:
        if signal.getsignal(number) == self._on_signal:  # a later one stays, and may call ours
            earlier = self._earlier.pop(number)
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def after_fork(self) -> None:
        """The child survives the job's signals as its rank does, but its parent can end it."""
        if signal.SIGTERM not in self._earlier:
            return
        self._restore(signal.SIGTERM)
        shielding.set_up_forked_child()


requests = Requests()
after_fork(requests.after_fork)
hooks.before_init.add(requests.begin_session)
hooks.on_shutdown.add(requests.stop_listening)
hooks.on_reset.add(requests.forget)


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
        began = monotonic()
        while self._decision is None and self._must_wait():
            if monotonic() > began + _LONGEST_PAUSE:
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
        return f"{requests.requested} on rank {self._uplink.rank}"  # nobody is left to ask

    def _must_wait(self) -> bool:
        coordinators = self._uplink.coordinators
        if (paused := self._paused) and paused[0] in coordinators:
            return requests.steps.position > paused[1]
        return bool(coordinators) and monotonic() < self._expects_pause_until

    def send_request(self) -> None:
        """The next call then waits a moment for the coordinator, so that the stop is soon."""
        coordinator = next(iter(self._uplink.coordinators), None)
        if requests.requested is not None and coordinator != self._told and not self._decision:
            self._expects_pause_until, self._told = monotonic() + _TIME_TO_COUNT, coordinator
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
