"""What a rank's `Monitor`, a `Coordinator` and `mlenv status` tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlenv.rendezvous.protocol import Message


@dataclass(frozen=True)
class Status(Message):
    """Where a rank is. As its last message, with the state `left` or `failed`, how it went."""

    rank: int
    host: str
    pid: int
    state: Literal["runs", "waits", "silent", "left", "failed"] = "silent"
    where: str = ""  # in the user's code
    detail: str = ""  # what a rank that runs waits for, or what made it fail
    share: float = 0.0  # of about the last minute, in which it waited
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
    awaited: Awaited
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


FromRank = Status | Alarm | Recovered | Survey | StopRequest | Reached | Arrived | Ping
ToRank = Status | Inquiry | Reported | Pause | Resume | StopAfter | Ping | Alive | Release
