"""Puts a job's bad end into words."""

from __future__ import annotations

import os

from mlenv.core.wording import name_ranks
from mlenv.launch import system
from mlenv.launch.job import Failure, Folder, Job

_WORKERS = os.path.dirname(__file__) + os.sep


def ending(failure: Failure) -> str:
    """Return the rest of a sentence that begins with the rank."""
    if failure.summary:
        return f"raised {failure.summary.splitlines()[0]}"
    if failure.status >= 0:
        return f"exited with status {failure.status}" + ("" if failure.status else ", too early")
    name = system.signal_name(-failure.status)
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


def failures(folder: Folder, ordered: list[Failure]) -> str:
    cause, *others = ordered
    parts = [f"Rank {cause.index} {ending(cause)}", cause.traceback or _stack(folder, cause.index)]
    if later := [
        failure for failure in others if not failure.is_echo and ending(failure) != ending(cause)
    ]:
        parts.append("\n".join(f"Then rank {f.index} {ending(f)}" for f in later))
    return "\n\n".join(part.strip() for part in parts if part)


def overdue(folder: Folder, job: Job, running: list[int]) -> str:
    # Rank 0 stays for the others after it has returned.
    late = [index for index in running if not folder.has("result", index)] or running
    parts = [f"time_limit={job.time_limit:g} s has passed, and {name_ranks(late)} did not finish."]
    for index in range(len(job.environs)):
        stack = _stack(folder, index) or "gave no stack; it may still have been starting."
        parts.append(f"Rank {index}:\n{stack}" if index in late else f"Rank {index} had returned.")
    return "\n\n".join(parts)


def _stack(folder: Folder, index: int) -> str:
    """Return the rank's last stack dump, less the frames that started it."""
    threads = folder.stack(index).split("\n\n")
    return "\n\n".join(text.partition(f'\n  File "{_WORKERS}')[0] for text in threads)
