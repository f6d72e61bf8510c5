"""The links as a monitor and a coordinator use them, and the clock that each of the two keeps."""

from __future__ import annotations

from time import monotonic  # by name, so that a test that mocks `time.monotonic` leaves it alone
from typing import get_args

from mlenv.job.link import Link
from mlenv.job.links import Links
from mlenv.job.listener import Hello
from mlenv.job.messages import FromRank, ToRank
from mlenv.job.status import State, Status

TICK = 0.25
_LONGEST_TICK = 1.0


class RunningClock:
    """Counts the time in which its thread has run, so a suspension makes nothing overdue."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last = monotonic()

    def advance(self) -> None:
        earlier = self._last
        self._last = monotonic()
        gap = self._last - earlier
        self.now += gap if 0 <= gap < _LONGEST_TICK else TICK


class Uplink:
    """A rank's links to its coordinators."""

    def __init__(self, links: Links) -> None:
        self.member = links.member
        self.clock = RunningClock()
        self.links: dict[int, Link[FromRank, ToRank]] = {}  # by the coordinator's rank
        self.gone: dict[int, Status] = {}
        self._source = links

    def take_new_links(self) -> list[int]:
        """Return the coordinators that have been reached since the last call."""
        sockets = dict(self._source.coordinators)
        new = {
            rank: Link[FromRank, ToRank](connection, get_args(ToRank))
            for rank, connection in sockets.items()
            if rank not in self.links
        }
        self.links = self.links | new  # not in place, since the program's thread reads it too
        return list(new)

    @property
    def coordinators(self) -> list[int]:
        """Those that are still there. The first decides."""
        linked = [rank for rank in self.member.coordinators if rank in self.links]
        return [rank for rank in linked if rank not in self.gone]

    def send(self, message: FromRank, to: int | None = None) -> None:
        """Send to one coordinator; by default to the one that decides, if any is left."""
        if to is None:
            to = next(iter(self.coordinators), None)
        if to is not None:
            self.links[to].send(message)


class Downlinks:
    """A coordinator's links to the ranks, its own among them."""

    def __init__(self, links: Links) -> None:
        self.rank = links.member.rank
        self.size = links.member.size
        self.clock = RunningClock()
        self.hellos: dict[int, Hello] = {}
        self.links: dict[int, Link[ToRank, FromRank]] = {}
        self.gone: dict[int, Status] = {}
        self.present: set[int] = set()  # linked, and not gone
        self._source = links

    def take_new_links(self) -> list[int]:
        """Return the ranks that have connected since the last call."""
        new = self._source.peers[len(self.links) :]
        for hello, connection in new:
            self.hellos[hello.rank] = hello
            self.links[hello.rank] = Link(connection, get_args(FromRank))
            self.present.add(hello.rank)
        return [peer.hello.rank for peer in new]

    def note_gone(self, status: Status) -> None:
        self.gone.setdefault(status.rank, status)
        self.present.discard(status.rank)

    def last_known(self, rank: int) -> Status:
        """Return what can be said of a rank without asking it."""
        if rank in self.gone:
            return self.gone[rank]
        if hello := self.hellos.get(rank):
            return Status(rank, hello.host, hello.pid, State.SILENT)
        return Status(rank, state=State.UNREACHED)

    def send(self, rank: int, message: ToRank) -> None:
        if rank in self.present:
            self.links[rank].send(message)

    def broadcast(self, message: ToRank) -> None:
        for rank in self.present - {self.rank}:
            self.send(rank, message)
        self.send(self.rank, message)  # last, since that rank may end the process on it


class AwaitedAnswers:
    """The ranks that have yet to answer a question to all. One that goes is no longer awaited."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._late = set(ranks.present)
        self._gone_count = len(ranks.gone)

    def note_answer(self, rank: int) -> None:
        self._late.discard(rank)

    def have_all_come(self) -> bool:
        if len(self._ranks.gone) != self._gone_count:  # which spares a pass for each message
            self._gone_count = len(self._ranks.gone)
            self._late &= self._ranks.present
        return not self._late
