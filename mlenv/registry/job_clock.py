"""When the scheduler will end the job."""

from __future__ import annotations

import contextlib
import os
import random
import subprocess
import threading
import time
from datetime import datetime

from mlenv.core.fields import RANK, WORLD_SIZE
from mlenv.core.parsers import is_digits
from mlenv.core.values import Environment
from mlenv.errors import ConfigError
from mlenv.launchers.slurm import job_reference
from mlenv.registry.current import current
from mlenv.registry.state import state

SQUEUE_TIME_LIMIT = 5.0
# A training loop may ask at every step on every rank, and a cluster has one controller.
CACHE_SECONDS = 30.0
_MOST_RANKS_AT_ONCE = 30  # in a larger job, the ranks but 0 ask that much less often
_UNLIMITED = 364 * 86400  # Slurm lets a job without a limit end in a year


def get_job_end_time() -> float | None:
    """Return the Unix time at which Slurm ends the job; None if unknown or unlimited."""
    environ = Environment(os.environ)
    if (job := job_reference(environ)) is None:
        return _end_time_at_launch(environ)
    if job not in state.end_times:
        _ask_first(job, environ)
    due, end_time = state.end_times[job]
    if time.monotonic() >= due:
        due = time.monotonic() + _interval()
        state.note_end_time(job, due, end_time)
        with contextlib.suppress(RuntimeError):  # from Python 3.12, no thread starts at exit
            threading.Thread(target=_renew, args=(job, due, end_time), daemon=True).start()
    return end_time


def _ask_first(job: str, environ: Environment) -> None:
    at_launch, interval = _end_time_at_launch(environ), _interval()
    if interval > CACHE_SECONDS and environ.text("SLURM_JOB_END_TIME"):
        state.note_end_time(job, time.monotonic() + random.Random().uniform(0, interval), at_launch)
    else:
        state.note_end_time(job, time.monotonic() + interval, _ask_squeue(job, at_launch))


def _renew(job: str, due: float, last: float | None) -> None:
    end_time = _ask_squeue(job, last)
    if state.end_times.get(job) == (due, last):  # unless `reset()` has come in between
        state.note_end_time(job, due, end_time)


def _interval() -> float:
    with contextlib.suppress(ConfigError):
        if (resolution := current().resolution).get(RANK):
            return CACHE_SECONDS * max(1, (resolution.get(WORLD_SIZE) or 1) / _MOST_RANKS_AT_ONCE)
    return CACHE_SECONDS


def _end_time_at_launch(environ: Environment) -> float | None:
    """`scontrol update TimeLimit` does not change the variable."""
    end = _parse_time(environ.text("SLURM_JOB_END_TIME") or "")
    start = _parse_time(environ.text("SLURM_JOB_START_TIME") or "") or time.time()
    return end if end and end - start < _UNLIMITED else None


def get_time_left() -> float | None:
    """Return the seconds until the job ends, never below 0; None if that is unknown."""
    end_time = get_job_end_time()
    return None if end_time is None else max(0.0, end_time - time.time())


def _ask_squeue(job: str, fallback: float | None) -> float | None:
    # The user's SQUEUE_* filters could hide the job.
    environ = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(
            ["squeue", "-h", "-j", job, "-o", "%e %l"],
            env=environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SQUEUE_TIME_LIMIT,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return fallback
    # A heterogeneous job has a line for each component.
    rows = [line.split() for line in listing.splitlines() if line.strip()]
    ends = [_parse_time(end) for end, *limit in rows if limit != ["UNLIMITED"]]
    return min(filter(None, ends), default=None) if rows else fallback


def _parse_time(text: str) -> float | None:
    if is_digits(text):
        return float(text) or None
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
