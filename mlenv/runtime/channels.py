"""The two ends of the links: a rank's way to its coordinator, and a coordinator's to the ranks."""

from __future__ import annotations

import time
from typing import get_args

from mlenv.rendezvous.links import Link, Links
from mlenv.runtime.messages import FromRank, Status, ToRank

TICK = 0.25
_LONGEST_TICK = 1.0


class RunningClock:
    """Counts the time in which its thread has run, so a suspension makes nothing overdue."""

    def __init__(self) -> None:
        self.now, self._last = 0.0, time.monotonic()

    def advance(self) -> None:
        earlier, self._last = self._last, time.monotonic()
        gap = self._last - earlier
        self.now += gap if gap < _LONGEST_TICK else TICK


class Uplink:
    def __init__(self, links: Links) -> None:
        self.hello, self.clock = links.hello, RunningClock()
        self.links: dict[int, Link[FromRank, ToRank]] = {
            rank: Link(connection, get_args(ToRank))
            for rank, connection in links.coordinators.items()
        }
        self.gone: dict[int, Status] = {}

    @property
    def coordinators(self) -> list[int]:
        """Those that are still there. The first decides."""
        return [rank for rank in self.links if rank not in self.gone]

    def send(self, message: FromRank, to: int | None = None) -> None:
        for rank in self.coordinators[:1] if to is None else [to]:
            self.links[rank].send(message)


class Downlinks:
    def __init__(self, links: Links) -> None:
        self.rank, self.size, self.clock = links.hello.rank, len(links.peers), RunningClock()
        self.hellos = {rank: peer.hello for rank, peer in links.peers.items()}
        self.links: dict[int, Link[ToRank, FromRank]] = {
            rank: Link(peer.socket, get_args(FromRank))
            # Its own comes last, since that rank may end the process on a message.
            for rank, peer in sorted(links.peers.items(), key=lambda item: item[0] == self.rank)
        }
        self.gone: dict[int, Status] = {}

    def last_known(self, rank: int) -> Status:
        return self.gone.get(rank) or Status(rank, self.hellos[rank].host, self.hellos[rank].pid)

    def send(self, rank: int, message: ToRank) -> None:
        if rank in self.links and rank not in self.gone:
            self.links[rank].send(message)

    def broadcast(self, message: ToRank) -> None:
        for rank in self.links:
            self.send(rank, message)
