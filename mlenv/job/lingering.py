"""Tells a rank that has left whether the job still works without it.

Destroying a group waits for pending collectives, and NCCL's also for the other ranks. After a
`sys.exit(1)` that wait must be cut short, since the others wait for this rank in turn. While rank 0
saves a checkpoint it must not be. An exit handler cannot see the exit status, so the rank asks the
coordinators what their own ranks are doing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from mlenv.job.channels import Downlinks, Uplink
from mlenv.job.messages import Activity, Goodbye, Lingering
from mlenv.job.status import Status

_TIME_BETWEEN_ANSWERS = 1.0  # since a rank's status may take a reading of the recorder
_LONGEST_HEALTHY_WAIT = 1.0


class Lingerer:
    """A rank's side. Make it as the rank leaves, once the monitor has stopped reading the links."""

    def __init__(self, uplink: Uplink) -> None:
        others = [rank for rank in uplink.coordinators if rank != uplink.member.rank]
        self._links = {rank: uplink.links[rank] for rank in others}
        # A silent coordinator is taken to work, since its script may be holding the GIL.
        self._is_working = dict.fromkeys(others, True)

    def may_others_work(self) -> bool:
        """Ask again, and tell from the answers so far whether a rank may still be at work."""
        for rank in self._links:
            self._read_answers(rank)
            self._links[rank].send(Lingering())
        return any(self._is_working.values())

    def _read_answers(self, rank: int) -> None:
        link = self._links[rank]
        with contextlib.suppress(OSError):  # it has been closed
            link.socket.setblocking(False)
        received = link.receive()
        if received is None:
            self._is_working[rank] = False
        for message in received or ():
            if isinstance(message, Activity):
                self._is_working[rank] = message.is_working
            elif isinstance(message, Goodbye):
                self._is_working[rank] = False


class LingerAnswers:
    """The coordinator's side."""

    def __init__(self, ranks: Downlinks, own_status: Callable[[], Status]) -> None:
        self._ranks = ranks
        self._own_status = own_status
        self._askers: set[int] = set()
        self._next_answer = 0.0

    def hear(self, rank: int) -> None:
        self._askers.add(rank)

    def tick(self) -> None:
        now = self._ranks.clock.now
        if not self._askers or now < self._next_answer:
            return
        self._next_answer = now + _TIME_BETWEEN_ANSWERS
        wait = self._own_status().wait
        is_stuck = wait is not None and wait.is_certain and wait.seconds >= _LONGEST_HEALTHY_WAIT
        answer = Activity(is_working=not is_stuck)
        while self._askers:
            self._ranks.links[self._askers.pop()].send(answer)
