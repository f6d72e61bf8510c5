"""What monitors, coordinators and `mlenv status` tell each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from mlenv.core.wire import UNCUT, Message
from mlenv.job.recorder import time_to_read
from mlenv.job.status import CollectiveId, Status


def time_to_answer(size: int) -> float:
    """Return the seconds in which every living rank of so large a job answers a question."""
    return 1.2 + size / 1000


def time_for_inquiry(size: int) -> float:
    """Return the same for an `Inquiry`, for which a rank may have to read its recorder."""
    return time_to_answer(size) + time_to_read()


@dataclass(frozen=True)
class Goodbye(Message):
    """A rank's last word to its coordinators, and a coordinator's to the ranks."""

    status: Status


# Alarms: a rank raises one, the coordinator asks every rank where it is, and then gives a verdict.


class Trouble(enum.Enum):
    STALL = "stall"
    STALL_LIMIT = "stall limit"
    FAILED_COLLECTIVE = "failed collective"
    PROGRESS_LIMIT = "progress limit"  # of this rank; the others may still make progress


@dataclass(frozen=True)
class Alarm(Message):
    trouble: Trouble
    seconds: float  # that the rank has waited; or its progress limit
    collective: CollectiveId | None = None
    status: Status | None = None  # the rank's, at that moment


@dataclass(frozen=True)
class Recovered(Message):
    """A rank that has raised the alarm goes on."""


@dataclass(frozen=True)
class Inquiry(Message):
    """Every rank replies with an `Answer`."""

    number: int
    alarm: Alarm


@dataclass(frozen=True)
class Answer(Message):
    inquiry: int
    status: Status
    # What the rank has called as the collective that the alarm names, if it has come that far:
    called: str = ""
    called_shape: str = ""


@dataclass(frozen=True)
class Settled(Message):
    """The alarm has been dealt with, and the job goes on."""

    jobs_idle: float | None = None  # the seconds since any rank made progress, if that is news


@dataclass(frozen=True)
class Exit(Message):
    """A limit has passed, and every rank must exit."""

    cause: str
    ranks_at_fault: str = field(metadata=UNCUT)  # between spaces
    seconds: float  # for which the job has stood still


# `mlenv status` asks one rank for a `Survey`, which that rank passes on to a coordinator.


@dataclass(frozen=True)
class Survey(Message):
    through_backup: bool = False


@dataclass(frozen=True)
class SurveyQuestion(Message):
    asker: int  # the rank that `mlenv status` is connected to


@dataclass(frozen=True)
class SurveyAnswer(Message):
    asker: int
    status: Status


# Stopping together: see `stop_agreement.py`.


@dataclass(frozen=True)
class StopRequest(Message):
    reason: str


@dataclass(frozen=True)
class Pause(Message):
    """Answer `should_stop()` for no further step, and send the last one."""

    number: int


@dataclass(frozen=True)
class Reached(Message):
    pause: int
    lap: int  # see `stop_requests.Position`
    step: float


@dataclass(frozen=True)
class Resume(Message):
    """Some rank has not answered the `Pause` in time."""


@dataclass(frozen=True)
class StopAfter(Message):
    lap: int
    step: float
    reason: str


# Waits that are meant to be long: see `long_waits.py`.


class Awaited(enum.Enum):
    MASTER = "rank 0"
    LOCAL_MASTERS = "local masters"
    ALL = "all"


@dataclass(frozen=True)
class Arrived(Message):
    turn: int  # counts a rank's long waits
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


# Leaving: see `lingering.py`.


@dataclass(frozen=True)
class Lingering(Message):
    """From a rank that has left, and still waits for its group to be destroyed."""


@dataclass(frozen=True)
class Activity(Message):
    """The answer, on the coordinator's own rank."""

    is_working: bool  # as opposed to waiting for communication


FromRank = (
    Goodbye
    | Alarm
    | Recovered
    | Answer
    | Survey
    | SurveyAnswer
    | StopRequest
    | Reached
    | Arrived
    | Ping
    | Lingering
)
ToRank = (
    Goodbye
    | Inquiry
    | Settled
    | Exit
    | SurveyQuestion
    | SurveyAnswer
    | Pause
    | Resume
    | StopAfter
    | Ping
    | Alive
    | Release
    | Activity
)
