"""The caller's orders to a supervisor: to pass on a signal, or to end the ranks.

The problem: each rank must get each signal once. `kill` reaches only the launcher, which has to
pass it on. Slurm signals every process of the job, and a second copy could cut a checkpoint short.

What does not work: the launcher cannot tell which of the two has happened.

The solution: the supervisor has a session of its own, so it is signalled only by one who signals
every process. It passes a signal on unless it has received that signal too.

An order is one byte on the control pipe, which is the supervisor's stdin. When the pipe closes, the
caller is gone.
"""

from __future__ import annotations

import functools
import os
import select
import signal
import time
from collections.abc import Iterable

from mlenv.core.log import debug
from mlenv.core.waiting import poll
from mlenv.launch.processes import system
from mlenv.launch.processes.event_loop import EventLoop
from mlenv.launch.processes.evidence import Evidence
from mlenv.launch.processes.folder import CANNOT_MEET, Folder
from mlenv.launch.processes.rank_processes import RankProcesses

# Any other byte is the number of a signal.
END_AS_PLANNED = 255
END_FOR_FAILURE = 254  # on another node
END_AT_LIMIT = 253
ASK_FOR_LINES = 252

_CONTROL_PIPE = 0
_CALLERS_DELAY = 5.0  # in passing on a signal, on a busy machine


class Orders:
    """Carries out the caller's orders, and remembers them."""

    def __init__(
        self, loop: EventLoop, ranks: RankProcesses, folder: Folder, evidence: Evidence
    ) -> None:
        self._loop = loop
        self._ranks = ranks
        self._folder = folder
        self._evidence = evidence
        self._own_signals = _OwnSignals()
        self.signals: list[int] = []  # that the caller has got, and so the ranks, in order
        self.ending: int | None = None  # the last order to end the ranks
        self.is_interrupted_twice = False

    @property
    def is_told_to_end(self) -> bool:
        return self.ending is not None

    def listen(self, held_warnings: Iterable[int]) -> None:
        """Begin, just after the ranks have started. They are owed the `held_warnings`."""
        self._own_signals.drop_pending()
        held = set(held_warnings)
        for order in _waiting_orders():
            if order in system.WARNINGS:
                held.add(order)  # it would kill the ranks, which have no handler yet
            else:
                self._loop.post(functools.partial(self._carry_out, order, went_to_all=False))
        self._loop.in_thread(self._own_signals.listen)
        self._loop.in_thread(self._read_orders)
        self._loop.in_thread(functools.partial(self._ranks.send_once_handled, held))

    def ranks_have_got(self, number: int) -> bool:
        """Tell whether the ranks have had this signal, though the caller may not have said so."""
        return number in self.signals or self._own_signals.has_seen(number)

    def _read_orders(self) -> None:
        while data := os.read(_CONTROL_PIPE, 1):
            order = data[0]
            went_to_all = order in system.PASSED_ON and self._own_signals.went_to_all(order)
            self._loop.post(functools.partial(self._carry_out, order, went_to_all=went_to_all))
        self._loop.abandon()

    def _carry_out(self, order: int, *, went_to_all: bool) -> None:
        if order in (END_AS_PLANNED, END_FOR_FAILURE, END_AT_LIMIT):
            debug("the supervisor is told to end the ranks")
            self.ending = order
            self._folder.mark(CANNOT_MEET)
        elif order == ASK_FOR_LINES:
            self._evidence.ask_for_lines()
        elif order in system.PASSED_ON:
            self._pass_on(order, went_to_all)
        elif order == signal.SIGTSTP:
            self._ranks.send_to_groups(signal.SIGSTOP)  # without a terminal, SIGTSTP is ignored
        else:
            self._ranks.send_to_groups(order)

    def _pass_on(self, number: int, went_to_all: bool) -> None:
        if number == signal.SIGINT and number in self.signals:
            self.is_interrupted_twice = True
            self._ranks.send(system.KILL)  # a rank that is stuck in a collective never sees Ctrl-C
        elif went_to_all:
            debug("%s went to every process, and is not passed on", system.signal_name(number))
        else:
            self._ranks.send(number)
        self.signals.append(number)


def _waiting_orders() -> bytes:
    """Return what the caller has sent by now."""
    if not system.IS_POSIX:
        return b""
    readable, _, _ = select.select([_CONTROL_PIPE], [], [], 0)
    return os.read(_CONTROL_PIPE, 4096) if readable else b""


class _OwnSignals:
    """The signals that this process has received. They are blocked, so none ends it."""

    def __init__(self) -> None:
        # By signal: when it came, until the caller's order for it is matched with that.
        self._arrivals: dict[int, list[float]] = {number: [] for number in system.PASSED_ON}

    def drop_pending(self) -> None:
        """Ignore what has come by now, since it may have come before the ranks existed."""
        if system.IS_POSIX:
            for number in signal.sigpending() & set(system.PASSED_ON):
                signal.sigwait([number])

    def listen(self) -> None:
        if not system.IS_POSIX:
            return
        while True:
            number = signal.sigwait(system.PASSED_ON)
            self._arrivals[number].append(time.monotonic())

    def has_seen(self, number: int) -> bool:
        return bool(self._arrivals[number])

    def went_to_all(self, number: int) -> bool:
        """Tell whether the signal that the caller has just got has come here too, or soon does."""
        if not system.IS_POSIX:
            return False
        oldest = time.monotonic() - _CALLERS_DELAY
        while poll(lambda: self.has_seen(number), system.SAME_SIGNAL_SECONDS):
            if self._arrivals[number].pop(0) > oldest:
                return True
        return False
