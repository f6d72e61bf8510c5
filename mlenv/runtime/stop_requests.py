"""This process's request to stop, and the signals that make one. It outlasts `shutdown()`."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from mlenv.registry.slurm_job import get_time_left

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

    def check_time(self) -> None:
        if (margin := self.time_left) is not None and self.requested is None:
            left = get_time_left()
            if left is not None and left < margin:
                self.request(f"less than {margin:g} s left")

    def listen(self, number: signal.Signals) -> None:
        if number not in self._earlier:
            self._earlier[number] = signal.signal(number, self._on_signal)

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
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.data.dataloader" in callers and sys.platform == "linux":
            # Torch gives its worker a handler that dies of a SIGTERM from anyone else.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_parent, daemon=True).start()


def _obey_only_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


requests = Requests()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=requests.after_fork)
