"""A job's record: the launcher's dated lines, the summary, and `events.jsonl`.

Every node that runs ranks follows the job's history, but only one writes it down, so that nothing
comes once for each node. `Nodes.keeps_record()` says which.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Collection

from mlenv.core.wording import on_one_line
from mlenv.launch.attempts import Attempt, Nodes, Verdict, is_failure
from mlenv.launch.processes.console import Console
from mlenv.launch.processes.failure import Failure, Reason
from mlenv.launch.processes.output import launcher_line
from mlenv.launch.processes.stacks import crash_in
from mlenv.launch.rank_output import LogDirectory
from mlenv.launch.record import stacks
from mlenv.launch.record.files import EventFile, append_line
from mlenv.launch.record.history import Ending, History, PastAttempt, Result
from mlenv.launch.record.summary import duration, summary

_REQUEUES = "SLURM_RESTART_COUNT"


class Record:
    """The agent tells it each step. It decides what of that to print and to write."""

    def __init__(self, nodes: Nodes, console: Console, directory: LogDirectory | None) -> None:
        self._nodes = nodes
        self._console = console
        self._file = EventFile(directory, console) if directory else None
        self._history = History()
        self._has_recorded_start = False  # of the last attempt
        self._logs: dict[int, str] = {}  # of its ranks on this node
        self._stacks: dict[int, str] = {}  # that those have dumped, other than at a crash

    def attempt_began(self, attempt: Attempt, rank_logs: dict[int, str]) -> None:
        """Note an attempt, just before its ranks start. `rank_logs` has their files by rank."""
        newly_left_out = [host for host in attempt.left_out if not self._history.is_left_out(host)]
        self._history.attempts.append(PastAttempt(attempt, began=time.time()))
        self._has_recorded_start = self._nodes.keeps_record()
        self._logs = rank_logs
        if attempt.number == 1:
            self._write("job_started", job=attempt.layout.run_id, requeues=_requeues())
        for host in newly_left_out:
            self._say(f"leaving out {host}, which was at fault in two attempts in a row.")
            self._write("node_left_out", host=host)
        self._write("attempt_started", hosts=attempt.hosts, world_size=sum(attempt.layout.sizes))
        if attempt.number > 1 or _requeues():
            _mark_logs(attempt, rank_logs)

    def ranks_ended(self, dumps: dict[int, str], first_progress: float | None) -> None:
        """Take what this node's ranks have dumped, by rank, and when the first made progress."""
        self._history.attempts[-1].first_progress = first_progress
        self._stacks = {rank: dump for rank, dump in dumps.items() if dump and not crash_in(dump)}
        for rank, path in self._logs.items():
            if crash := crash_in(dumps[rank]):
                stacks.append_to_log(path, rank, crash)

    def attempt_ended(self, verdict: Verdict, result: Result, cause: str) -> None:
        """Note how the last attempt has ended. `cause` is a sentence, unless it has finished."""
        past = self._history.attempts[-1]
        past.end(verdict, result, cause)
        failure = verdict.cause if result is Result.FAILED else None
        if failure and failure.reason is Reason.STALL:
            self._publish_stacks(failure)
        self._write(
            "attempt_ended",
            result=result.value,
            seconds=round(past.seconds, 3),
            cause=cause or None,
            **_blame(failure, verdict.host),
        )

    def _publish_stacks(self, stall: Failure) -> None:
        """Show the culprits'. If all ranks hang, one node's will do for the console."""
        is_first_node = self._history.attempts[-1].attempt.layout.node_rank == 0
        ranks: Collection[int] = stall.ranks_at_fault
        if not ranks and (self._logs or is_first_node):
            ranks = self._stacks.keys()
        chosen = {rank: stack for rank, stack in self._stacks.items() if rank in ranks}
        stacks.publish(chosen, self._logs, self._console)

    def restarting(self, verdict: Verdict) -> None:
        assert verdict.cause and verdict.next_counts
        if is_failure(verdict.cause):
            counts = verdict.next_counts
            if self._is_keeper():
                self._tell(f"restart {counts.failures} of {counts.max_restarts}: ", verdict.cause)
        else:
            self._say(f"restarting the ranks, since {on_one_line(verdict.cause.text)}.")

    def job_ended(self, ending: Ending) -> None:
        """Say why this node ends as it does, and sum up a job that had a failure."""
        history = self._history
        keeps_record = bool(history.attempts) and self._is_keeper()
        if keeps_record or ending.is_own_news or self._nodes.speaks_for_itself():
            if ending.cause and ending.cause.text not in ending.remark:
                self._tell(self._opening(ending), ending.cause)
            if ending.remark:
                self._console.say(ending.remark)
        if not keeps_record:
            return
        history.end()
        is_told_in_one_line = len(history.attempts) == 1 and ending.cause is not None
        if history.failures and not is_told_in_one_line:
            self._console.say(summary(history, ending.result))
        self._write(
            "job_ended",
            result=ending.result.value,
            status=ending.status,
            seconds=round(history.seconds, 3),
            lost_seconds=round(history.lost_seconds, 3),
            cause=ending.remark or (ending.cause.text if ending.cause else None),
        )

    def _tell(self, opening: str, cause: Failure) -> None:
        """Say the cause, after its traceback if that is not the last one in sight."""
        if cause.traceback:
            self._console.show(cause.traceback.rstrip())
        self._console.say(opening + on_one_line(cause.text))

    def _opening(self, ending: Ending) -> str:
        """Return what goes before the last cause. After one attempt, that is the whole summary."""
        attempts = self._history.attempts
        if ending.result is Result.STOPPED:
            return "stopped: "
        if not attempts:
            return ""
        counts = attempts[-1].attempt.counts
        if counts.failures >= counts.max_restarts > 0:
            return "no restart is left: "
        if counts.restarts == 0:
            return f"failed after {duration(attempts[0].seconds)}: "
        return ""

    def _is_keeper(self) -> bool:
        """Tell whether this node writes the record now.

        It takes over from a keeper that has gone. But to a node that was stopped for a while, one
        that has ended the job in good order looks the same, and only the file can tell.
        """
        if not self._nodes.keeps_record():
            return False
        if self._has_recorded_start or self._file is None:
            return True
        return not self._file.has_gone_past(self._history.attempts[-1].attempt)

    def _say(self, text: str) -> None:
        if self._is_keeper():
            self._console.say(text)

    def _write(self, event: str, **facts: object) -> None:
        if self._file and self._is_keeper():
            self._file.write(event, self._history.attempts[-1].attempt.number, facts)


def _blame(failure: Failure | None, host: str) -> dict[str, object]:
    """Return the keys of an event that say what kind of failure it was, and whose."""
    if failure is None:
        return {}
    ranks = list(failure.ranks_at_fault)
    return {
        "kind": failure.reason.name.lower(),
        "rank": ranks[0] if len(ranks) == 1 else None,
        "ranks": ranks if len(ranks) > 1 else None,
        "host": host or None,
        "place": failure.place or None,
        "stalled_seconds": round(failure.stalled_seconds, 3) or None,
    }


def _requeues() -> int:
    text = os.environ.get(_REQUEUES, "")
    return int(text) if text.isdecimal() else 0


def _mark_logs(attempt: Attempt, rank_logs: dict[int, str]) -> None:
    """Part each rank's new output from that of earlier attempts, which may have run elsewhere."""
    after = f" after requeue {_requeues()}" if _requeues() else ""
    for rank, path in rank_logs.items():
        mark = f"attempt {attempt.number}{after}, rank {rank} on {socket.gethostname()}"
        with contextlib.suppress(OSError):  # the rank's output will meet the same, and report it
            append_line(path, launcher_line(mark))
