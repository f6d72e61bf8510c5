"""What monitors, coordinators and `mlenv status` tell each other, and the two ends of a link."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from time import monotonic  # by name, so that a test that mocks `time.monotonic` leaves it alone
from typing import Literal, get_args

from mlenv.core.wire import Message
from mlenv.job.link import Link
from mlenv.job.links import Links
from mlenv.job.listener import Hello


@dataclass(frozen=True)
class Status(Message):
    """Where a rank is. As its last message, with the state `left` or `failed`, how it went."""

    rank: int
    host: str
    pid: int
    state: str = "silent"
    where: str = ""  # in the user's code
    detail: str = ""  # what a rank that runs waits for, or what made it fail
    share: float = 0.0  # of about the last minute, in which it waited; NaN if unknown
    uptime: float = 0.0
    job: str = ""
    stop: str = ""  # how far its calls of `should_stop()` have come, once a stop is agreed

    # What it waits in, as far as that is known:
    operation: str = ""
    waited: float = 0.0  # without going any further
    is_certain: bool = False
    peers: str = ""  # the ranks that it may be waiting for, between spaces; empty for any
    group: str = ""  # torch's name
    group_label: str = ""  # the user's; empty for the default group
    backend: str = ""
    number: int = 0
    shape: str = ""

    inquiry: int = 0  # the one that this answers
    # What it has called as the collective that the inquiry names, if it has come that far:
    called: str = ""
    called_shape: str = ""

    @property
    def is_gone(self) -> bool:
        return self.state in ("left", "failed")


# Stalls


@dataclass(frozen=True)
class Alarm(Message):
    backend: str
    group: str
    number: int
    waited: float
    has_failed: bool
    is_past_limit: bool


@dataclass(frozen=True)
class Recovered(Message):
    """A rank that has raised the alarm goes on."""


@dataclass(frozen=True)
class Inquiry(Message):
    """Every rank answers with its `Status`."""

    id: int  # a rank that `mlenv status` has asked; above the ranks, the number of a stall
    backend: str = ""
    group: str = ""
    number: int = 0
    has_failed: bool = False


@dataclass(frozen=True)
class Survey(Message):
    """Asks for every rank's `Status`, through the master or its deputy."""

    through_deputy: bool = False


@dataclass(frozen=True)
class Reported(Message):
    fatal_cause: str = ""  # if the ranks must exit


# Stopping


@dataclass(frozen=True)
class StopRequest(Message):
    reason: str


@dataclass(frozen=True)
class Pause(Message):
    """Answer `should_stop()` for no further step, and send the last one."""

    round: int


@dataclass(frozen=True)
class Reached(Message):
    round: int
    lap: int  # see `stop_requests.Position`
    step: float


@dataclass(frozen=True)
class Resume(Message):
    pass


@dataclass(frozen=True)
class StopAfter(Message):
    lap: int
    step: float
    reason: str


# Long waits

Awaited = Literal["rank 0", "local masters", "all"]


@dataclass(frozen=True)
class Arrived(Message):
    turn: int
    awaited: str
    patience: float  # how long it may go without hearing that those are alive


@dataclass(frozen=True)
class Ping(Message):
    """To an awaited rank, and back."""


@dataclass(frozen=True)
class Alive(Message):
    """All the awaited ranks have answered."""


@dataclass(frozen=True)
class Release(Message):
    turn: int
    have_some_left: bool  # and none has failed


# Leaving


@dataclass(frozen=True)
class Lingering(Message):
    """From a rank that has left, and still waits for its group to be destroyed."""


@dataclass(frozen=True)
class Activity(Message):
    """The answer, on the coordinator's own rank."""

    is_working: bool  # as opposed to waiting for communication


FromRank = Status | Alarm | Recovered | Survey | StopRequest | Reached | Arrived | Ping | Lingering
ToRank = (
    Status | Inquiry | Reported | Pause | Resume | StopAfter | Ping | Alive | Release | Activity
)


TICK = 0.25
_LONGEST_TICK = 1.0


class RunningClock:
    """Counts the time in which its thread has run, so a suspension makes nothing overdue."""

    def __init__(self) -> None:
        self.now, self._last = 0.0, monotonic()

    def advance(self) -> None:
        earlier, self._last = self._last, monotonic()
        gap = self._last - earlier
        self.now += gap if 0 <= gap < _LONGEST_TICK else TICK


class Uplink:
    def __init__(self, links: Links) -> None:
        self.rank = links.member.rank
        self.hello = Hello("", self.rank, socket.gethostname(), os.getpid(), False)
        self.clock = RunningClock()
        self.links: dict[int, Link[FromRank, ToRank]] = {
            rank: Link(links.coordinators[rank], get_args(ToRank))
            for rank in links.member.coordinators
            if links.is_complete and rank in links.coordinators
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
        self.rank, self.size, self.clock = links.member.rank, links.member.size, RunningClock()
        peers = {peer.hello.rank: peer for peer in links.peers}
        self.hellos = {rank: peer.hello for rank, peer in peers.items()}
        self.links: dict[int, Link[ToRank, FromRank]] = {
            rank: Link(peer.socket, get_args(FromRank))
            # Its own comes last, since that rank may end the process on a message.
            for rank, peer in sorted(peers.items(), key=lambda item: item[0] == self.rank)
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


def time_to_answer(size: int) -> float:
    return 1.2 + size / 1000
