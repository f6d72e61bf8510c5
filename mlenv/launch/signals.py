"""Gets a signal to each rank once, whether the launcher alone or the whole job received it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from mlenv.launch import system

# How far apart one sender's signals to the launcher and to the supervisor may arrive.
SAME_SIGNAL_SECONDS = 0.5
_LAUNCHERS_DELAY = 5.0  # in passing one on, on a busy machine


def forward(pass_on: Callable[[int], None]) -> None:
    """In the launcher: hand its signals to the supervisor."""

    def suspend(number: int, _: object) -> None:
        pass_on(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        pass_on(signal.SIGCONT)

    for number in system.PASSED_ON:
        if not system.stays_ignored(number):
            signal.signal(number, lambda received, _: pass_on(received))
    if system.IS_POSIX and not system.stays_ignored(signal.SIGTSTP):
        signal.signal(signal.SIGTSTP, suspend)


def ignore() -> None:
    """In the launcher, once the ranks have ended: a late signal must not replace their status."""
    for number in system.PASSED_ON:
        signal.signal(number, signal.SIG_IGN)


class Witness:
    """In the supervisor, which is signalled only by who signals every process, as Slurm does."""

    def __init__(self) -> None:
        self._received: dict[int, list[float]] = {number: [] for number in system.PASSED_ON}
        # What has come by now may have come before the ranks existed.
        for number in signal.sigpending() & set(system.PASSED_ON) if system.IS_POSIX else ():
            signal.sigwait([number])

    def listen(self) -> None:
        while system.IS_POSIX:
            self._received[signal.sigwait(system.PASSED_ON)].append(time.monotonic())

    def has_seen(self, number: int) -> bool:
        return bool(self._received[number])

    def ranks_got(self, number: int, since: float) -> bool:
        """Tell whether the signal that the launcher got at `since` went to every process."""
        times = self._received[number]
        while system.IS_POSIX and (times or time.monotonic() < since + SAME_SIGNAL_SECONDS):
            if not times:
                time.sleep(0.005)
            elif times.pop(0) > since - _LAUNCHERS_DELAY:
                return True
        return False
