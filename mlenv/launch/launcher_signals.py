"""The signals that `mlenv run` receives: it passes them on to its ranks, and remembers them."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

from mlenv.launch.processes import system
from mlenv.launch.processes.console import Console


class LauncherSignals:
    """SIGUSR1 and SIGUSR2 are warnings, after which the job goes on. The others end it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._send: Callable[[int], None] | None = None  # while ranks run
        self._unsent: list[int] = []
        self.ending: list[int] = []  # in the order in which they came
        self._warnings: set[int] = set()
        self.fresh_warnings: set[int] = set()  # since `begin_attempt()`

    def listen_for_warnings(self) -> None:
        """Call this first of all: the default for a warning is to end the process."""
        for number in system.WARNINGS:
            signal.signal(number, self._on_signal)

    def listen_for_the_rest(self) -> None:
        """Call this once there are waits that look at `ending`."""
        for number in system.ENDING:
            if not system.stays_ignored(number):
                signal.signal(number, self._on_signal)
        if system.IS_POSIX and not system.stays_ignored(signal.SIGTSTP):
            signal.signal(signal.SIGTSTP, self._suspend)

    def ignore_all(self) -> None:
        """Keep a late signal from replacing the ranks' status."""
        for number in system.PASSED_ON:
            signal.signal(number, signal.SIG_IGN)

    def begin_attempt(self) -> tuple[int, ...]:
        """Return the warnings that the new ranks are owed.

        That is all so far. Ranks that had stopped for one would have ended the job, and time that
        ran out for the last ranks runs out for these.
        """
        self._unsent = []
        self.fresh_warnings = set()
        return tuple(self._warnings)

    @contextlib.contextmanager
    def passed_to(self, send: Callable[[int], None]) -> Iterator[None]:
        """Pass on what has come since `begin_attempt()`, and what comes within the block."""
        self._send = send
        self._pass_on()
        try:
            yield
        finally:
            self._send = None

    def _on_signal(self, number: int, _: object) -> None:
        self._console.is_signalled = True
        if number in system.ENDING:
            self._console.is_ending = True
            self.ending.append(number)
        else:
            self._warnings.add(number)
            self.fresh_warnings.add(number)
        self._pass_on(number)

    def _suspend(self, number: int, _: object) -> None:
        """Stop the ranks and then this process, for Ctrl-Z. They go on together."""
        self._pass_on(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._pass_on(signal.SIGCONT)

    def _pass_on(self, *numbers: int) -> None:
        """Send these signals and any earlier ones, or keep them until there are ranks."""
        self._unsent += numbers
        # A handler may empty the list between a test and the pop, so the pop is the test.
        with contextlib.suppress(IndexError):
            while self._send:
                self._send(self._unsent.pop(0))
