"""Waits that are meant to be long. While the awaited ranks live, no limit applies to them."""

from __future__ import annotations

import threading
from collections import defaultdict

from mlenv.core.process import task_state
from mlenv.errors import RendezvousError
from mlenv.job.messages import TICK, Alive, Arrived, Awaited, Downlinks, Ping, Release, Uplink

_PINGS_IN_PATIENCE = 4
_FOR_GOOD = Release(turn=2**62, have_some_left=False)


class Waiter:
    """A rank's side."""

    def __init__(self, uplink: Uplink, masters_pid: int, timeout: float) -> None:
        self.call = ""  # the user's, while it waits
        self.arrived = Arrived(0, "all", 0)
        self.heard_at = 0.0
        self._uplink, self._masters_pid, self._timeout = uplink, masters_pid, timeout
        self._release = Release(0, have_some_left=False)
        self._news = threading.Event()

    def wait(self, call: str, awaited: Awaited, patience: float) -> bool:
        """Return once those ranks have come or left, or any has failed. See `wait_long()`."""
        uplink = self._uplink
        self.arrived = Arrived(self.arrived.turn + 1, awaited, min(patience, self._timeout))
        self.heard_at, self.call = uplink.clock.now, call
        try:
            self.announce()
            while self._release.turn < self.arrived.turn and uplink.coordinators:
                if uplink.clock.now - self.heard_at > self._timeout:
                    raise RendezvousError(
                        f"Gave up in {call}: it waits for {awaited}, and has had no answer for "
                        f"{self._timeout:g} s. A rank is stopped or cut off. See its output."
                    )
                self._news.wait(TICK)
                self._news.clear()
        finally:
            self.call = ""
        if self._release.turn < self.arrived.turn:
            return {status.state for status in uplink.gone.values()} == {"left"}
        return self._release.have_some_left

    def announce(self) -> None:
        if self.call:
            self._uplink.send(self.arrived)

    def hear(self, message: Alive | Release) -> None:
        self.heard_at = self._uplink.clock.now
        if isinstance(message, Release) and message.turn > self._release.turn:
            self._release = message
            self._news.set()

    def tick(self) -> None:
        # A rank 0 that holds the GIL is silent too. On its own host that can be told apart.
        is_in_sight = self.call and self._masters_pid and self.arrived.awaited != "all"
        if is_in_sight and task_state(self._masters_pid) in ("R", "S", "D"):
            self.hear(Alive())


class Releases:
    """The coordinator's side."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._turns: dict[int, int] = defaultdict(int)  # each rank's latest
        self._released = 0
        self._open: Arrived | None = None
        self._pinged: set[int] | None = None  # those that have yet to answer
        self._next_ping = 0.0

    def hear(self, rank: int, message: Arrived | Ping) -> None:
        if isinstance(message, Ping):
            (self._pinged or set()).discard(rank)
            return
        self._turns[rank] = message.turn
        is_less_patient = self._open is None or message.patience < self._open.patience
        if message.turn > self._released and is_less_patient:
            self._open, self._next_ping = message, 0.0

    def give_up(self) -> None:
        """Release every wait, also those to come. The ranks then wait in torch's barrier."""
        self._ranks.broadcast(_FOR_GOOD)

    def tick(self) -> None:
        ranks, wait = self._ranks, self._open
        if wait is None:
            return
        if wait.awaited == "local masters":
            awaited = [rank for rank, hello in ranks.hellos.items() if hello.is_local_master]
        else:
            awaited = [0] if wait.awaited == "rank 0" else list(ranks.hellos)
        late = {rank for rank in awaited if self._turns[rank] < wait.turn} - ranks.gone.keys()
        endings = {status.state for status in ranks.gone.values()}
        if not late or "failed" in endings:
            self._released, self._open, self._pinged = wait.turn, None, None
            ranks.broadcast(Release(wait.turn, have_some_left=endings == {"left"}))
        elif self._pinged is None and ranks.clock.now >= self._next_ping:
            self._pinged = late
            self._next_ping = ranks.clock.now + wait.patience / _PINGS_IN_PATIENCE
            for rank in late:
                ranks.send(rank, Ping())
        elif self._pinged is not None and not self._pinged & late:
            self._pinged = None
            ranks.broadcast(Alive())
