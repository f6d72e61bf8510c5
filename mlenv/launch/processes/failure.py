"""Why ranks have ended early, and the outcome of one start of a node's ranks."""

from __future__ import annotations

import enum
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlenv.job.whereabouts import Note
from mlenv.launch.processes import system


class Reason(enum.IntEnum):
    """Why ranks have ended early. Where several are reported, each explains those after it."""

    INCURABLE = enum.auto()  # a setting is wrong, and would be after a restart too
    STALL = enum.auto()
    LOST_NODE = enum.auto()
    EARLY_WARNING = enum.auto()  # SIGUSR1 or SIGUSR2 has killed ranks that were starting again
    FAILURE = enum.auto()
    NODE_LEFT = enum.auto()
    CONSEQUENCE = enum.auto()  # a broken connection or a timeout, which another rank explains
    NODE_CAME = enum.auto()


@dataclass(frozen=True)
class Failure:
    """What has ended a job's ranks early: one of them, or something that befell a node.

    It travels to the other nodes as JSON. So all is plain data, except a function's `exception`.
    """

    reason: Reason
    time: float
    status: int  # as `subprocess` gives it: negative for a signal
    index: int | None = None  # the rank's number on its node; None if the failure is no rank's
    summary: str = ""  # the type and message of the exception that it raised
    place: str = ""  # the user's line at which it did so, or crashed
    traceback: str = ""  # or its stack at a crash
    has_waited: bool = False  # it has ended in a long wait for other ranks
    exception: bytes = b""  # pickled; only a rank of `spawn()` leaves it
    text: str = ""  # the sentence for the user. A stall brings one, and the launcher adds the rest
    ranks_at_fault: Sequence[int] = ()  # for a stall, these are not the rank that has left
    stalled_seconds: float = 0.0

    @property
    def is_consequence(self) -> bool:
        return self.reason is Reason.CONSEQUENCE

    @property
    def is_crash(self) -> bool:
        """Tell whether this is more than what a SIGTERM to the job may lead to."""
        if self.reason is Reason.STALL:
            return True
        if self.summary and not self.is_consequence:
            return True
        return self.killed_by not in (None, signal.SIGTERM)

    @property
    def killed_by(self) -> int | None:
        """Return the signal of which the rank has died, if it has."""
        return -self.status if self.status < 0 else None

    def ending(self) -> str:
        """Return the rest of a sentence that begins with the rank."""
        if self.summary:
            return f"raised {self.summary.splitlines()[0]}"
        if self.status == 0:
            return "exited with status 0, too early"
        if self.status > 0:
            return f"exited with status {self.status}"
        name = system.signal_name(-self.status)
        if name == "SIGKILL":
            return "was killed by SIGKILL, perhaps for lack of memory"
        return f"was killed by {name}"


def cause_first(failures: Iterable[Failure]) -> list[Failure]:
    """Sort failures so that the first is the one to tell the user of."""
    return sorted(failures, key=lambda failure: (failure.reason, failure.time))


@dataclass(frozen=True)
class Outcome:
    """How one start of a node's ranks has ended."""

    failures: list[Failure]  # the cause comes first
    unfinished: list[int]  # the ranks that still ran at the time limit, or when told to end
    problem: str = ""  # why no rank was started, or none may be again
    ran_to_end: bool = False  # every rank has ended well, and `should_stop()` had not told it to
    stop_reason: str = ""  # why `should_stop()` had told a rank to stop, if it had
    has_lost_output: bool = False  # a log file could not be written
    notes: Sequence[Note] = ()  # of a script's ranks, by index, if they had to be ended
