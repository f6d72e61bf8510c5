"""Finds the ranks that were awaited, when a timeout has ended one that waited."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.job import stall_report
from mlenv.job.status import Status
from mlenv.job.whereabouts import Note
from mlenv.launch.processes.failure import Failure, Reason

_SHORTEST_TIMEOUT = 1.5  # a rank that aborts sooner has not done so for its wait


def with_culprits(cause: Failure | None, notes: Sequence[Note]) -> Failure | None:
    """Return a stall in place of a waiter's failure, if the ranks' notes show who was late."""
    if cause is None or not (cause.is_consequence and cause.has_waited):
        return cause
    own = next((note for note in notes if note.status.rank in cause.ranks_at_fault), None)
    if own is None or own.last_wait is None or own.last_wait.waited < _SHORTEST_TIMEOUT:
        return cause

    # The others' waits may have ended since, as this rank's end has broken their connections.
    halfway = own.last_wait_at - own.last_wait.waited / 2
    statuses = [_as_at(halfway, note) for note in notes]
    verdict = stall_report.on_wait_without_watch(own.last_wait, statuses)
    named = set(map(int, verdict.ranks_at_fault.split()))
    late = [status.rank for status in statuses if status.rank in named and not status.waited]
    if not late:
        return cause
    findings = " ".join(verdict.cause.splitlines())
    return Failure(
        Reason.STALL,
        own.last_wait_at,
        cause.status,
        text=f"{findings} Then {cause.text}",
        ranks_at_fault=sorted(late),
        stalled_seconds=own.last_wait.waited,
    )


def _as_at(time: float, note: Note) -> Status:
    """Return a rank's last wait if that went on after `time`, and else where it is."""
    return note.last_wait if note.last_wait and note.last_wait_at > time else note.status
