"""When the scheduler will end the job."""

from __future__ import annotations

import os
import subprocess
import time
from datetime import datetime

from mlenv.parsers import is_digits
from mlenv.registry.state import state
from mlenv.values import Environment

SQUEUE_TIME_LIMIT = 5.0
# A training loop may ask at every step, and squeue loads the cluster's one controller.
CACHE_SECONDS = 30.0


def get_job_end_time() -> float | None:
    """Return the Unix time at which Slurm ends the job; None if unknown or unreadable."""
    environ = Environment(os.environ)
    if stated := environ.text("SLURM_JOB_END_TIME"):
        return _parse_time(stated)
    job = environ.text("SLURM_JOB_ID") or environ.text("SLURM_JOBID")
    if not (job and is_digits(job)):
        return None
    # One task of an array has the array's own id, under which squeue lists them all.
    if job == environ.text("SLURM_ARRAY_JOB_ID") and environ.text("SLURM_ARRAY_TASK_ID"):
        job += f"_{environ.text('SLURM_ARRAY_TASK_ID')}"
    asked_at, end_time = state.end_times.get(job, (None, None))
    if asked_at is None or time.monotonic() - asked_at >= CACHE_SECONDS:
        end_time = _ask_squeue(job, fallback=end_time)
        state.note_end_time(job, time.monotonic(), end_time)
    return end_time


def get_time_left() -> float | None:
    """Return the seconds until the job ends, never below 0; None if that is unknown."""
    end_time = get_job_end_time()
    return None if end_time is None else max(0.0, end_time - time.time())


def _ask_squeue(job: str, fallback: float | None) -> float | None:
    # The user's SQUEUE_* filters could hide the job.
    environ = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(
            ["squeue", "-h", "-j", job, "-o", "%e"],
            env=environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SQUEUE_TIME_LIMIT,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return fallback
    # A heterogeneous job has a line for each component.
    return min(filter(None, map(_parse_time, listing.split())), default=None)


def _parse_time(text: str) -> float | None:
    if is_digits(text):
        return float(text) or None
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
