"""What Slurm's commands tell of this job and do to it: its end time, and a requeue."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import subprocess
import time
from collections.abc import Mapping
from datetime import datetime

from mlenv.core.fields import RANK, WORLD_SIZE, is_digits
from mlenv.core.log import debug
from mlenv.core.printing import say
from mlenv.core.threads import start_thread
from mlenv.core.values import Environment
from mlenv.detection.slurm import job_reference
from mlenv.errors import ConfigError, MlenvError
from mlenv.registry.current import current
from mlenv.runtime import hooks

SQUEUE_TIME_LIMIT = 5.0
# A training loop may ask at every step on every rank, and a cluster has one controller.
CACHE_SECONDS = 30.0
_MOST_RANKS_AT_ONCE = 30  # in a larger job, the ranks but 0 ask that much less often
_TIME_TO_REQUEUE = 60.0
# The exit statuses that a shell gives for these:
_TIMED_OUT = 124
NOT_STARTED = 127
_UNLIMITED = 364 * 86400  # Slurm lets a job without a limit end in a year

_end_times: dict[str, tuple[float, float | None]] = {}  # by job: when to ask, and the last answer
hooks.on_reset.add(_end_times.clear)


def get_job_end_time() -> float | None:
    """Return the Unix time at which Slurm ends the job; None if unknown or unlimited.

    It is cheap enough for every step. Only the first call may wait for `squeue`, for at most 5 s.
    Later ones return the last answer, and renew it in the background.
    """
    environ = Environment(os.environ)
    job = job_reference(environ)
    if job is None:
        return _end_time_at_launch(environ)
    if job not in _end_times:
        _ask_first(job, environ)
    due, end_time = _end_times[job]
    if time.monotonic() >= due:
        next_due = time.monotonic() + _interval()
        _end_times[job] = (next_due, end_time)
        renew = functools.partial(_renew, job, next_due, end_time)
        with contextlib.suppress(RuntimeError):  # from Python 3.12, no thread starts at exit
            start_thread("squeue", renew, "the end time may be outdated")
    return end_time


def _ask_first(job: str, environ: Environment) -> None:
    at_launch = _end_time_at_launch(environ)
    interval = _interval()
    if interval > CACHE_SECONDS and environ.text("SLURM_JOB_END_TIME"):
        # The ranks of a large job go by the variable at first, and spread out their questions.
        delay = random.Random().uniform(0, interval)
        _end_times[job] = (time.monotonic() + delay, at_launch)
    else:
        _end_times[job] = (time.monotonic() + interval, _ask_squeue(job, at_launch))


def _renew(job: str, due: float, last: float | None) -> None:
    end_time = _ask_squeue(job, last)
    if _end_times.get(job) == (due, last):  # unless `reset()` has come in between
        _end_times[job] = (due, end_time)


def _interval() -> float:
    """Return the seconds for which this rank keeps an answer."""
    with contextlib.suppress(ConfigError):
        resolution = current().resolution
        if resolution.get(RANK):
            size = resolution.get(WORLD_SIZE) or 1
            return CACHE_SECONDS * max(1, size / _MOST_RANKS_AT_ONCE)
    return CACHE_SECONDS


def _end_time_at_launch(environ: Environment) -> float | None:
    """Return the end time in the variables, which `scontrol update TimeLimit` does not change."""
    end = _parse_time(environ.text("SLURM_JOB_END_TIME") or "")
    start = _parse_time(environ.text("SLURM_JOB_START_TIME") or "") or time.time()
    return end if end and end - start < _UNLIMITED else None


def get_time_left() -> float | None:
    """Return the seconds until the job ends, never below 0; None if that is unknown.

    Example:
        left = env.get_time_left()
        if left is None or left > 600:
            evaluate()
    """
    end_time = get_job_end_time()
    return None if end_time is None else max(0.0, end_time - time.time())


def run_command(
    words: list[str], seconds: float, environ: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Return what has come by the deadline. A failure to start or to end has a shell's status."""
    try:
        done = subprocess.run(
            words, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as late:
        complaint = f"{words[0]} did not end in {seconds:g} s"
        return subprocess.CompletedProcess(words, _TIMED_OUT, _decode(late.stdout), complaint)
    except OSError as error:
        return subprocess.CompletedProcess(words, NOT_STARTED, "", str(error))
    output = _decode(done.stdout)
    return subprocess.CompletedProcess(words, done.returncode, output, _decode(done.stderr))


def _decode(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")


def _ask_squeue(job: str, fallback: float | None) -> float | None:
    """Return the end time that `squeue` gives; `fallback` if it gives no answer."""
    # The user's SQUEUE_* filters could hide the job.
    environ = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    environ["SLURM_TIME_FORMAT"] = "%s"
    answer = run_command(["squeue", "-h", "-j", job, "-o", "%e %l"], SQUEUE_TIME_LIMIT, environ)
    # A heterogeneous job has a line for each component.
    rows = [line.split() for line in answer.stdout.splitlines() if line.strip()]
    if answer.returncode != 0 or not rows:
        return fallback
    ends = [_parse_time(end) for end, *limit in rows if limit != ["UNLIMITED"]]
    return min((end for end in ends if end), default=None)


def _parse_time(text: str) -> float | None:
    if is_digits(text):
        return float(text) or None
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        return None


def ask_for_requeue() -> bool:
    """Tell whether the job will run again. Raise `MlenvError` if Slurm refuses."""
    environ = Environment(os.environ)
    job = job_reference(environ)
    if job is None:
        return False
    restarts = environ.text("SLURM_RESTART_COUNT") or "0"
    facts = _facts(job)
    if facts.get("Restarts", restarts) != restarts:
        return True  # it has been requeued already
    if _is_cancelled(facts):
        say(f"mlenv: Slurm job {job} was cancelled, so it is not requeued.")
        return False
    debug("asking Slurm to requeue job %s", job)
    answer = _scontrol(job, "requeue", job)
    # Below 0, the requeue itself has ended scontrol, along with the job.
    if answer.returncode <= 0 or _facts(job).get("Restarts", restarts) != restarts:
        return True
    raise MlenvError(
        f"Slurm refuses to requeue job {job}: {(answer.stderr or answer.stdout).strip()}. Only a "
        "batch job can be requeued, and on some sites it needs `#SBATCH --requeue`."
    )


def _facts(job: str) -> dict[str, str]:
    """Return the `Key=value` pairs of the job's first record. A heterogeneous job has several."""
    # The first line is left out, since it holds the job's name, which is any text.
    _, _, listing = _scontrol(job, "show", "job", job).stdout.partition("\n")
    facts: dict[str, str] = {}
    for key, value in re.findall(r"(?<!\S)(\w+)=(\S*)", listing):
        facts.setdefault(key, value)
    return facts


def _is_cancelled(facts: dict[str, str]) -> bool:
    """Tell whether somebody has cancelled the job, as opposed to a preemption or the time limit.

    While its processes run, a job that Slurm has ended is COMPLETING, whatever the cause.
    """
    if facts.get("JobState") not in ("COMPLETING", "CANCELLED"):
        return False
    # A job that was only suspended for another keeps that PreemptTime.
    is_preempted = facts.get("PreemptTime", "None") != "None" and facts.get("SuspendTime") == "None"
    return not (is_preempted or facts.get("Reason") == "TimeLimit")


def _scontrol(job: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    answer = run_command(["scontrol", *arguments], _TIME_TO_REQUEUE)
    if answer.returncode in (_TIMED_OUT, NOT_STARTED):
        raise MlenvError(
            f"Cannot ask Slurm to requeue job {job}: {answer.stderr}. Submit it again by hand."
        )
    return answer
