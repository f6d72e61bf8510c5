"""What a rank's `Monitor` and the leader's `Coordinator` tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


class Part(Protocol):
    """One concern of a monitor or of the coordinator, run by its thread."""

    def handle(self, rank: int, message: object) -> None: ...
    def tick(self) -> None: ...


@dataclass(frozen=True)
class Hello:
    nonce: str
    rank: int
    is_local_master: bool


@dataclass(frozen=True)
class Goodbye:
    """The last message. One with no words stands for a link that has broken."""

    how: str = ""  # the rest of a sentence that begins with the rank


# Stalls


@dataclass(frozen=True)
class Alarm:
    group: str
    number: int  # of the collective in that group
    has_failed: bool
    is_past_limit: bool


@dataclass(frozen=True)
class Inquiry:
    id: int
    group: str
    number: int


@dataclass(frozen=True)
class Status:
    inquiry: int
    where: str  # in the user's code
    groups: str  # the names of those that it is in, between spaces
    # What it called as the collective in question; empty if it has not come that far.
    called: str = ""
    shape: str = ""
    # The oldest collective that it has not finished; empty if there is none.
    pending: str = ""
    pending_group: str = ""
    pending_number: int = 0
    milliseconds: int = 0


@dataclass(frozen=True)
class Reported:
    must_exit: bool = False


# Stopping


@dataclass(frozen=True)
class StopRequest:
    reason: str


@dataclass(frozen=True)
class Pause:
    """Make no further call of `should_stop()` return, and send the count of those that have."""

    round: int


@dataclass(frozen=True)
class Count:
    round: int
    calls: int


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class StopAt:
    call: int
    reason: str


# Long waits


@dataclass(frozen=True)
class Arrived:
    turn: int
    awaited: str  # "master", "local masters" or "all"


@dataclass(frozen=True)
class Release:
    turn: int


FROM_RANKS = (Hello, Goodbye, Alarm, Status, StopRequest, Count, Arrived)
FROM_LEADER = (Goodbye, Inquiry, Reported, Pause, Resume, StopAt, Release)
