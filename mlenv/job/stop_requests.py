"""A process's own request to stop, what makes it, and the steps that it has asked about."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from mlenv.core.process import after_fork
from mlenv.job import shielding, worker_requests
from mlenv.runtime import hooks
from mlenv.runtime.slurm_job import get_time_left

_Handler = Callable[[int, FrameType | None], object] | int | None


# A lap and a step, which only grows. A step below the last one begins a lap. In lap 0 no step has
# been passed, and the calls are counted.
Position = tuple[int, float]
START: Position = (0, 0)


class Steps:
    """Turns the steps that `should_stop()` is given into a position that ranks can compare."""

    def __init__(self) -> None:
        self.position = START

    def advance(self, step: int | None) -> bool:
        """Tell whether this call is about another step than the last."""
        earlier = self.position
        lap, last = earlier
        if step is None:
            if lap == 0:
                self.position = (0, last + 1)
        elif lap == 0 or step < last:
            self.position = (lap + 1, step)
        else:
            self.position = (lap, step)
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
        """Note the first request. This takes no lock, so a signal handler can call it."""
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
        margin = self.time_left
        if margin is not None and self.requested is None:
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
