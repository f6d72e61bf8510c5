"""What is known of one rank at one moment."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from mlenv.core.wire import Message

GPU_WAIT = "a wait for the GPU"  # a `Wait.operation`, where the recorder knows of no collective


class State(enum.Enum):
    RUNS = "runs"
    WAITS = "waits"  # for communication
    SILENT = "silent"  # it is linked, but does not answer
    UNREACHED = "unreached"  # it has never been linked
    LEFT = "left"
    FAILED = "failed"


@dataclass(frozen=True)
class CollectiveId(Message):
    """Names one collective in the same way on all the ranks of its group."""

    backend: str
    group: str
    number: int


@dataclass(frozen=True)
class Wait(Message):
    """The communication that a rank waits in, as far as that is known."""

    operation: str
    seconds: float = 0.0  # without going any further
    is_certain: bool = False  # that it waits for a rank, and not for the GPU or for local work
    peers: str = ""  # the ranks that it may be waiting for, between spaces; empty for any
    group: str = ""  # torch's name
    group_label: str = ""  # the user's; empty for the default group
    collective: CollectiveId | None = None  # if the flight recorder has it
    shape: str = ""
    is_outside: bool = False  # the group's other members need not be ranks of this job


@dataclass(frozen=True)
class Job(Message):
    """What a rank knows of the job as a whole."""

    id: str = ""
    uptime: float = 0.0  # since its first attempt began
    attempt: int | None = None  # from 1, under a launcher that restarts


@dataclass(frozen=True)
class Status(Message):
    """Where a rank is, or how it went."""

    rank: int
    host: str = ""
    pid: int = 0
    state: State = State.SILENT
    where: str = ""  # in the user's code
    detail: str = ""  # what a rank that runs waits for, or what made it fail
    worker: int | None = None  # the pid of the DataLoader worker that it waits for
    wait: Wait | None = None  # also of a rank that has failed in it
    share: float = math.nan  # of about the last minute, in which it waited; NaN if unknown
    idle: float | None = None  # the seconds since it last made progress, if it can tell
    standing: float = 0.0  # the seconds at one place and without progress, if a launcher asks
    stop: str = ""  # how far its calls of `should_stop()` have come, once a stop is agreed
    job: Job = Job()

    @property
    def waited(self) -> float:
        return self.wait.seconds if self.wait else 0.0

    @property
    def is_live(self) -> bool:
        return self.state in (State.RUNS, State.WAITS)

    @property
    def is_gone(self) -> bool:
        return self.state in (State.LEFT, State.FAILED)
