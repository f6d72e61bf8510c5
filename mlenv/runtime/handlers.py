"""Signal handlers that chain to earlier ones, and what becomes of them in a forked child."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

from mlenv.errors import ConfigError, call_site

_Handler = Callable[[int, FrameType | None], object] | int | None


def checked(numbers: Sequence[object]) -> list[signal.Signals]:
    usable = {each for each in signal.Signals if each.name not in ("SIGKILL", "SIGSTOP")}
    for number in numbers:
        if not isinstance(number, int) or isinstance(number, bool) or number not in usable:
            raise ConfigError(
                f"stop_on() at {call_site()} got {number!r}, which is no signal that can be "
                "handled. Pass one such as signal.SIGUSR1."
            )
    if numbers and threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            f"stop_on() at {call_site()} sets signal handlers. Call it in the main thread."
        )
    return [each for each in usable if each in numbers]


class Handlers:
    def __init__(self, on_signal: Callable[[str], None]) -> None:
        self._on_signal = on_signal
        self._earlier: dict[int, _Handler] = {}

    def add(self, number: signal.Signals) -> None:
        if number not in self._earlier:
            self._earlier[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._on_signal(signal.Signals(number).name)
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    def restore(self, *numbers: int) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python does not allow it
        for number in numbers or list(self._earlier):
            # A later handler stays, and may still call ours.
            if number in self._earlier and signal.getsignal(number) == self._handle:
                earlier = self._earlier.pop(number)
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def after_fork(self) -> None:
        """The child survives the job's signals as its rank does, but its parent can end it."""
        if signal.SIGTERM not in self._earlier:
            return
        self.restore(signal.SIGTERM)
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.data.dataloader" in callers and sys.platform == "linux":
            # Torch gives its worker a handler that dies of a SIGTERM from anyone else.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_parent, daemon=True).start()


def _obey_only_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
