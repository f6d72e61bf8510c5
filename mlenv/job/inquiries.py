"""A coordinator's answer to alarms: it asks every rank where it is, and prints one report."""

from __future__ import annotations

from dataclasses import replace

from mlenv.core.printing import say
from mlenv.job import stall_report
from mlenv.job.channels import AwaitedAnswers, Downlinks
from mlenv.job.messages import (
    Alarm,
    Answer,
    Inquiry,
    Recovered,
    Settled,
    Trouble,
    time_for_inquiry,
    time_to_answer,
)

# The rank that has waited longest is next heard when that time has doubled. The others are due a
# little later than it each time, and this share of the wait keeps them quiet.
_QUIET_SHARE = 0.6


class _OpenInquiry:
    def __init__(self, question: Inquiry, ranks: Downlinks) -> None:
        self.question = question
        self.asked_at = ranks.clock.now
        self.alarms: dict[int, Alarm] = {}  # by rank; all of these await its end
        self.answers: dict[int, Answer] = {}
        self.awaited = AwaitedAnswers(ranks)


class Inquiries:
    """Holds one inquiry at a time, which serves all the alarms that come meanwhile."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._open: _OpenInquiry | None = None
        self._count = 0
        self._quiet_until = 0.0  # about stalls
        self._has_reported_failure = False
        self._progress_at: float | None = None  # of any rank, as the last inquiry found
        self._has_reported_doubt = False  # since then

    def hear(self, rank: int, message: Answer | Alarm | Recovered) -> None:
        match message:
            case Answer():
                self._hear_answer(rank, message)
            case Alarm():
                self._hear_alarm(rank, message)
            case Recovered():
                self._quiet_until = 0.0

    def _hear_answer(self, rank: int, answer: Answer) -> None:
        if self._open and answer.inquiry == self._open.question.number:
            self._open.answers[rank] = answer
            self._open.awaited.note_answer(rank)

    def _hear_alarm(self, rank: int, alarm: Alarm) -> None:
        if self._open:
            self._open.alarms[rank] = alarm
            if rank in self._open.answers:  # it may have failed since, or waited for longer
                self._ranks.send(rank, self._open.question)
        elif self._is_news(alarm):
            self._count += 1
            self._open = _OpenInquiry(
                Inquiry(self._count, replace(alarm, status=None)), self._ranks
            )
            self._open.alarms[rank] = alarm
            self._ranks.broadcast(self._open.question)
        else:
            self._ranks.send(rank, Settled(self._jobs_idle()))

    def _is_news(self, alarm: Alarm) -> bool:
        match alarm.trouble:
            case Trouble.STALL:
                return self._ranks.clock.now >= self._quiet_until
            case Trouble.STALL_LIMIT:
                return True
            case Trouble.FAILED_COLLECTIVE:
                return not self._has_reported_failure
            case Trouble.PROGRESS_LIMIT:
                idle = self._jobs_idle()
                return idle is None or idle >= alarm.seconds

    def _jobs_idle(self) -> float | None:
        return None if self._progress_at is None else self._ranks.clock.now - self._progress_at

    def tick(self) -> None:
        inquiry = self._open
        if inquiry is None or not self._is_over(inquiry):
            return
        self._open = None
        ranks = self._ranks
        answers = {rank: Answer(0, ranks.last_known(rank)) for rank in range(ranks.size)}
        for rank, alarm in inquiry.alarms.items():
            if alarm.status and rank in ranks.present:  # so that no alarm is lost to a slow answer
                answers[rank] = Answer(0, replace(alarm.status, rank=rank))
        answers |= inquiry.answers
        report = self._report_stall(inquiry, answers)
        if report is None or report.exit is None:
            report = self._report_idleness(inquiry, answers)
        if report and report.exit:
            ranks.broadcast(report.exit)
            return
        for rank in inquiry.alarms:
            ranks.send(rank, Settled(self._jobs_idle()))

    def _is_over(self, inquiry: _OpenInquiry) -> bool:
        ranks = self._ranks
        waited = ranks.clock.now - inquiry.asked_at
        if waited >= time_for_inquiry(ranks.size) or ranks.rank in ranks.gone:
            return True
        has_failed = inquiry.question.alarm.trouble is Trouble.FAILED_COLLECTIVE
        if has_failed and not ranks.gone and waited < time_to_answer(ranks.size):
            return False  # others may be about to fail with the same timeout
        return inquiry.awaited.have_all_come()

    def _report_stall(
        self, inquiry: _OpenInquiry, answers: dict[int, Answer]
    ) -> stall_report.Report | None:
        """Print the report of a wait, unless that has ended meanwhile."""
        stalled = {
            rank: alarm
            for rank, alarm in inquiry.alarms.items()
            if alarm.trouble is not Trouble.PROGRESS_LIMIT and _still_holds(alarm, answers[rank])
        }
        if not stalled:
            return None
        past_limit = [rank for rank in stalled if stalled[rank].trouble is Trouble.STALL_LIMIT]
        sender = past_limit[0] if past_limit else next(iter(stalled))
        report = stall_report.report(stalled[sender], sender, answers)
        say(report.text)
        if stalled[sender].trouble is Trouble.FAILED_COLLECTIVE:
            self._has_reported_failure = True
        longest = max(answer.status.waited for answer in answers.values())
        self._quiet_until = inquiry.asked_at + _QUIET_SHARE * longest
        return report

    def _report_idleness(
        self, inquiry: _OpenInquiry, answers: dict[int, Answer]
    ) -> stall_report.Report | None:
        """Print where all ranks are, if none has made progress for as long as an alarm says."""
        idle_ranks = {
            rank: alarm
            for rank, alarm in inquiry.alarms.items()
            if alarm.trouble is Trouble.PROGRESS_LIMIT
        }
        if not idle_ranks:
            return None
        sender = min(idle_ranks, key=lambda rank: idle_ranks[rank].seconds)
        now = self._ranks.clock.now
        idle = stall_report.jobs_idle(answer.status for answer in answers.values())
        if idle is None or idle < idle_ranks[sender].seconds:
            self._progress_at = now - (idle or 0.0)
            self._has_reported_doubt = False
            return None
        report = stall_report.report(idle_ranks[sender], sender, answers)
        if report.exit or not self._has_reported_doubt:
            say(report.text)
        self._has_reported_doubt = True
        self._progress_at = now  # if the job goes on, the next look is a whole limit away
        return report


def _still_holds(alarm: Alarm, answer: Answer) -> bool:
    """Tell whether a rank is still in the wait for which it has raised the alarm."""
    wait = answer.status.wait
    if wait is None or wait.seconds < alarm.seconds:
        return False
    return alarm.collective in (None, wait.collective)
