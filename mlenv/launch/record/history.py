"""The attempts that a node has taken part in, and the time that went into each."""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass

from mlenv.launch.attempts import Attempt, Verdict
from mlenv.launch.processes.failure import Failure


class Result(enum.Enum):
    """How an attempt or a job has ended. The values are in `events.jsonl`, and never change."""

    FINISHED = "finished"
    STOPPED = "stopped"  # as somebody had asked: by a signal, or through `should_stop()`
    FAILED = "failed"
    RESTARTED = "restarted"  # an attempt, though nothing went wrong; a node has come, for one
    LEFT = "left"  # this node has finished, and has not waited to hear from the others


@dataclass(frozen=True)
class Ending:
    """How this node's part in the job ends."""

    result: Result
    status: int
    cause: Failure | None = None
    remark: str = ""  # what the cause does not tell, such as why no attempt follows
    is_own_news: bool = False  # no other node knows it, so none could say it for this one


@dataclass
class PastAttempt:
    """An attempt, with this node's Unix times for it."""

    attempt: Attempt
    began: float
    first_progress: float | None = None  # of this node's ranks, if any was seen
    ended: float | None = None
    verdict: Verdict | None = None
    result: Result | None = None
    cause: str = ""

    def end(self, verdict: Verdict, result: Result, cause: str) -> None:
        self.ended = time.time()
        self.verdict = verdict
        self.result = result
        self.cause = cause

    @property
    def seconds(self) -> float:
        return max(0.0, (self.ended or time.time()) - self.began)

    @property
    def worked_until(self) -> float:
        """Return when the ranks last got on. Ending them, and a stall before that, is lost time."""
        ended = self.began + self.seconds
        failure = self.verdict.cause if self.verdict else None
        if failure is None or not failure.time:
            return ended
        # That time is from another node's clock, so it is held to what is known here.
        return max(
            self.first_progress or self.began, min(failure.time, ended) - failure.stalled_seconds
        )


class History:
    """The attempts so far, oldest first."""

    def __init__(self) -> None:
        self.attempts: list[PastAttempt] = []
        self._ended = 0.0

    def end(self) -> None:
        """Stop the clock, so that the summary and the last event give the same times."""
        self._ended = time.time()

    @property
    def failures(self) -> list[PastAttempt]:
        return [past for past in self.attempts if past.result is Result.FAILED]

    @property
    def seconds(self) -> float:
        return max(0.0, self._ended - self.attempts[0].attempt.job_began)

    @property
    def lost_seconds(self) -> float:
        """Return the time from each attempt's last work to the next one's first, or to the end.

        An attempt in which no progress was seen is taken to have worked from its start.
        """
        starts = [past.first_progress or past.began for past in self.attempts[1:]]
        lost = 0.0
        for past, next_start in zip(self.attempts, [*starts, self._ended], strict=True):
            if past.result in (Result.FAILED, Result.RESTARTED):
                lost += max(0.0, next_start - past.worked_until)
        return lost

    def is_left_out(self, host: str) -> bool:
        """Tell whether the last attempt has passed over this node for its faults."""
        return bool(self.attempts) and host in self.attempts[-1].attempt.left_out
