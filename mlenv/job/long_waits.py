"""Waits that are meant to be long, as in `master_first()`. They are no stall.

Where every rank is linked, a rank waits outside torch, so that no timeout applies either. The
coordinator pings the awaited ranks, and only their silence counts as a wait. Otherwise the rank
waits in torch's barrier, and the watch is told to excuse that.
"""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlenv.core.process import task_state
from mlenv.errors import RendezvousError
from mlenv.job.channels import TICK, Downlinks, Uplink
from mlenv.job.messages import Alive, Arrived, Awaited, Ping, Release
from mlenv.job.status import State, Status

_PINGS_IN_PATIENCE = 4
_FOR_GOOD = Release(turn=2**62, have_some_left=False)
_ALIVE_STATES = ("R", "S", "D")  # as Linux has them; a stopped process is T

_excused: list[str] = []


@contextlib.contextmanager
def excusing(call: str) -> Iterator[None]:
    """Keep the watch from counting a wait in the block, which is the user's `call`."""
    _excused.append(call)
    try:
        yield
    finally:
        _excused.remove(call)


def excused_call() -> str:
    return next(iter(_excused), "")


def _have_only_left(gone: Iterable[Status]) -> bool:
    """Tell whether some ranks have gone, and none of them has failed."""
    return {status.state for status in gone} == {State.LEFT}


class Waiter:
    """A rank's side. The program's thread calls `wait()`, and the monitor's the rest."""

    def __init__(self, uplink: Uplink, masters_pid: int, timeout: float) -> None:
        self.call = ""  # the user's, while it waits
        self.arrived = Arrived(0, Awaited.ALL, 0)
        self.heard_at = 0.0  # that the awaited ranks are alive
        self._uplink = uplink
        self._masters_pid = masters_pid
        self._timeout = timeout
        self._release = Release(0, have_some_left=False)
        self._news = threading.Event()

    def wait(self, call: str, awaited: Awaited, patience: float) -> bool:
        """Wait until those ranks have come or left, or any has failed.

        Returns:
            Whether some ranks have left, and none has failed.
        """
        uplink = self._uplink
        self.arrived = Arrived(self.arrived.turn + 1, awaited, min(patience, self._timeout))
        self.heard_at = uplink.clock.now
        self.call = call
        try:
            self.announce()
            while not self._is_released() and uplink.coordinators:
                if uplink.clock.now - self.heard_at > self._timeout:
                    raise RendezvousError(
                        f"Gave up in {call}: it waits for {awaited.value}, and has had no answer "
                        f"for {self._timeout:g} s. A rank is stopped or cut off. See its output."
                    )
                self._news.wait(TICK)
                self._news.clear()
        finally:
            self.call = ""
        if self._is_released():
            return self._release.have_some_left
        return _have_only_left(uplink.gone.values())

    def _is_released(self) -> bool:
        return self._release.turn >= self.arrived.turn

    def announce(self) -> None:
        """Tell the coordinator that decides now, if this rank waits."""
        if self.call:
            self._uplink.send(self.arrived)

    def hear(self, message: Alive | Release) -> None:
        self.heard_at = self._uplink.clock.now
        if isinstance(message, Release) and message.turn > self._release.turn:
            self._release = message
            self._news.set()

    def tick(self) -> None:
        # A rank 0 that holds the GIL is silent too. On its own host that can be told apart.
        is_in_sight = self.call and self._masters_pid and self.arrived.awaited is not Awaited.ALL
        if is_in_sight and task_state(self._masters_pid) in _ALIVE_STATES:
            self.hear(Alive())


class Releases:
    """The coordinator's side."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._turns: dict[int, int] = defaultdict(int)  # each rank's latest
        self._released_turn = 0
        self._open: Arrived | None = None  # the least patient of those that wait
        self._pinged: set[int] | None = None  # those that have yet to answer
        self._next_ping = 0.0

    def hear(self, rank: int, message: Arrived | Ping) -> None:
        if isinstance(message, Ping):
            if self._pinged is not None:
                self._pinged.discard(rank)
            return
        self._turns[rank] = message.turn
        is_less_patient = self._open is None or message.patience < self._open.patience
        if message.turn > self._released_turn and is_less_patient:
            self._open = message
            self._next_ping = 0.0

    def give_up(self) -> None:
        """Release every wait, also those to come. The ranks then wait in torch's barrier."""
        self._ranks.broadcast(_FOR_GOOD)

    def tick(self) -> None:
        ranks = self._ranks
        wait = self._open
        if wait is None:
            return
        late = {rank for rank in self._awaited(wait) if self._turns[rank] < wait.turn}
        has_one_failed = any(status.state is State.FAILED for status in ranks.gone.values())
        if not late or has_one_failed:
            self._release(wait.turn)
        elif self._pinged is None:
            self._ping_if_due(late, wait.patience)
        elif self._pinged.isdisjoint(late):
            self._pinged = None
            ranks.broadcast(Alive())

    def _awaited(self, wait: Arrived) -> set[int]:
        present = self._ranks.present
        match wait.awaited:
            case Awaited.MASTER:
                return present & {0}
            case Awaited.LOCAL_MASTERS:
                return {rank for rank in present if self._ranks.hellos[rank].is_local_master}
            case Awaited.ALL:
                return present

    def _release(self, turn: int) -> None:
        self._released_turn = turn
        self._open = None
        self._pinged = None
        self._ranks.broadcast(Release(turn, _have_only_left(self._ranks.gone.values())))

    def _ping_if_due(self, late: set[int], patience: float) -> None:
        now = self._ranks.clock.now
        if now >= self._next_ping:
            self._pinged = late
            self._next_ping = now + patience / _PINGS_IN_PATIENCE
            for rank in late:
                self._ranks.send(rank, Ping())
