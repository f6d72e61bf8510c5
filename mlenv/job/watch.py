"""A rank's watch. It raises the alarm when a wait has lasted, or the rank has made no progress."""

from __future__ import annotations

import math
import sys
import threading
from dataclasses import dataclass, replace

from mlenv.core.log import debug
from mlenv.core.printing import say
from mlenv.job import frames, stall_report
from mlenv.job.channels import Uplink
from mlenv.job.limit_exit import exit_at_limit
from mlenv.job.locator import Locator, summary_of
from mlenv.job.messages import (
    Alarm,
    Answer,
    Inquiry,
    Recovered,
    Settled,
    Trouble,
    time_for_inquiry,
)
from mlenv.job.status import State, Status
from mlenv.runtime import torch_private
from mlenv.runtime.options import Limits


@dataclass
class _OpenAlarm:
    """One that awaits a verdict."""

    alarm: Alarm
    untried: list[int]  # the coordinators that have not had it
    answer_by: float = math.inf


class Watch:
    """Decides when to raise an alarm, and sees that some coordinator, or this rank, deals with it.

    The monitor's thread calls every method but `report_failure()` and `last_status()`.
    """

    def __init__(self, locator: Locator, limits: Limits, uplink: Uplink) -> None:
        self.limits = limits
        self._locator = locator
        self._uplink = uplink
        self._clock = uplink.clock
        self._looked_at = 0.0  # how long the present wait had lasted at the last look
        self._backends_timeout: float | None = None  # read once for each long wait
        self._others_progress_at = -math.inf  # the latest that a coordinator has told of
        self._open: _OpenAlarm | None = None
        self._is_settled = threading.Event()
        self._failure: Status | None = None  # the wait that has failed
        self._has_heard_of_failure = False

    def tick(self) -> None:
        self._locator.sample()
        if self._open and self._clock.now >= self._open.answer_by:
            self._pass_on(self._open)
        if self._uplink.member.size > 1:
            self._check_for_stall()
        self._check_for_progress()

    def status(self, *, may_read: bool = True) -> Status:
        if self._failure is None and (error := _uncaught_error()):
            return self.last_status(error)
        return self._failure or self._locator.status(may_read=may_read)

    def answer(self, inquiry: Inquiry) -> Answer:
        if inquiry.alarm.trouble is Trouble.FAILED_COLLECTIVE:
            self._has_heard_of_failure = True
        if inquiry.alarm.trouble is Trouble.PROGRESS_LIMIT:
            self._locator.progress.look_closely(self._clock.now)
        if open_alarm := self._open:  # the coordinator is alive, and needs time for the others
            open_alarm.answer_by = self._clock.now + 2 * self._time_to_answer()
        answer = Answer(inquiry.number, self.status())
        wanted = inquiry.alarm.collective
        called = self._locator.recorded(wanted) if wanted else None
        return replace(answer, called=called.name, called_shape=called.shape) if called else answer

    # When to raise an alarm

    def _check_for_stall(self) -> None:
        waited = self._locator.waited()
        has_gone_on = waited < self._looked_at
        if has_gone_on:
            self._uplink.send(Recovered())
        if has_gone_on or waited == 0:
            self._looked_at = 0.0
            self._backends_timeout = None
        elif self._open is None and waited >= self._next_look():
            self._look_closer(waited)

    def _next_look(self) -> float:
        """Return after how long the wait is due for a look: doubling, and at the limit."""
        due = self._first_look()
        while due <= self._looked_at:
            due *= 2
        if self._looked_at < self.limits.stall_limit:
            return min(due, self.limits.stall_limit)
        # Past the limit with no exit: the wait was not certain, or no answer came.
        return min(due, 2 * self._looked_at)

    def _first_look(self) -> float:
        """A backend such as NCCL ends the process at its timeout, so the report must come first."""
        if self.limits.stall_warning == math.inf:
            return math.inf
        if self._backends_timeout is None:
            device = self._locator.watched.device_in_use()
            self._backends_timeout = torch_private.shortest_fatal_timeout(device)
        return min(self.limits.stall_warning, self._backends_timeout / 2)

    def _look_closer(self, waited: float) -> None:
        status = self.status()
        wait = status.wait
        if wait and wait.seconds < waited:
            # The thread has stood still for longer than its collective, so the GPU has gone on.
            self._locator.shorten_wait(waited - wait.seconds)
            return
        self._looked_at = waited
        if wait:
            is_past_limit = wait.is_certain and waited >= self.limits.stall_limit
            trouble = Trouble.STALL_LIMIT if is_past_limit else Trouble.STALL
            self._raise_alarm(Alarm(trouble, wait.seconds, wait.collective, status))

    def _check_for_progress(self) -> None:
        if self._open is not None or not self._is_past_progress_limit():
            return
        self._locator.progress.look_closely(self._clock.now)
        if self._is_past_progress_limit():
            self._raise_alarm(Alarm(Trouble.PROGRESS_LIMIT, self.limits.progress_limit))

    def _is_past_progress_limit(self) -> bool:
        own_idle = self._locator.idle()
        if own_idle is None:
            return False
        jobs_idle = min(own_idle, self._clock.now - self._others_progress_at)
        return jobs_idle >= self.limits.progress_limit

    def report_failure(self, error: BaseException) -> None:
        """Have the rank at fault named, before this one's end breaks the links."""
        if self.limits.first_report == math.inf or not self._uplink.links:
            return
        self._failure = self._locator.status_in_failure(error)
        wait = self._failure.wait
        assert wait is not None
        self._raise_alarm(
            Alarm(Trouble.FAILED_COLLECTIVE, wait.seconds, wait.collective, self._failure)
        )
        self._is_settled.wait(4 * self._time_to_answer())

    def forget_failure(self) -> None:
        self._failure = None

    def last_status(self, error: BaseException | None) -> Status:
        if error is None:
            return replace(self._locator.status_at([]), state=State.LEFT, where="")
        status = self._failure or self._locator.status_at(frames.of_error(error))
        return replace(status, state=State.FAILED, detail=summary_of(error))

    # Having it dealt with

    def _raise_alarm(self, alarm: Alarm) -> None:
        debug("rank %d raises the alarm: %s", self._uplink.member.rank, alarm.trouble.value)
        self._is_settled.clear()
        self._open = open_alarm = _OpenAlarm(alarm, self._uplink.coordinators)
        self._pass_on(open_alarm)

    def try_next_coordinator(self) -> None:
        if open_alarm := self._open:
            open_alarm.answer_by = 0.0

    def _pass_on(self, open_alarm: _OpenAlarm) -> None:
        """Give the alarm to the next coordinator, or deal with it here if none is left."""
        untried = [rank for rank in open_alarm.untried if rank not in self._uplink.gone]
        coordinator = untried[0] if untried else None
        if self._would_repeat_failure(open_alarm.alarm, coordinator):
            self.settle(Settled())
        elif coordinator is None:
            self._report_alone(open_alarm.alarm)
        else:
            open_alarm.untried = untried[1:]
            open_alarm.answer_by = self._clock.now + self._time_to_answer()
            self._uplink.send(open_alarm.alarm, coordinator)

    def _would_repeat_failure(self, alarm: Alarm, coordinator: int | None) -> bool:
        """Only the master remembers that it has reported a failure. Any other would do so again."""
        if alarm.trouble is not Trouble.FAILED_COLLECTIVE:
            return False
        return self._has_heard_of_failure and coordinator != self._uplink.member.master

    def _report_alone(self, alarm: Alarm) -> None:
        """Report what this rank knows. The first two ranks of each node print that."""
        member = self._uplink.member
        if self._uplink.links:
            others = [self._uplink.gone.get(rank) or Status(rank) for rank in self._uplink.links]
        else:
            others = [Status(rank, state=State.UNREACHED) for rank in range(member.size)]
        answers = {status.rank: Answer(0, status) for status in (*others, self.status())}
        report = stall_report.report(alarm, member.rank, answers)
        if member.size == 1:
            say(report.text)
        elif self._locator.watched.local_rank <= 1:
            say(f"{report.text}\n  The other ranks cannot be asked.")
        if report.exit:
            exit_at_limit(report.exit, member.rank)
        self.settle(Settled(jobs_idle=0.0 if alarm.trouble is Trouble.PROGRESS_LIMIT else None))

    def settle(self, verdict: Settled) -> None:
        if verdict.jobs_idle is not None:
            self._others_progress_at = self._clock.now - verdict.jobs_idle
        self._open = None
        self._is_settled.set()

    def _time_to_answer(self) -> float:
        return time_for_inquiry(self._uplink.member.size)


def _uncaught_error() -> BaseException | None:
    """Return what has ended the script, while its threads or exit handlers keep the rank alive."""
    has_ended = not threading.main_thread().is_alive()
    return getattr(sys, "last_value", None) if has_ended else None
