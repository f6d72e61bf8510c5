"""The text of the `SpawnError` that tells of failed ranks, or of the time limit."""

from __future__ import annotations

from mlenv.core.wording import grouped, name_ranks
from mlenv.launch.processes.failure import Failure
from mlenv.launch.processes.folder import RESULT, Folder
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.stacks import RankStack


def describe_failures(folder: Folder, failures: list[Failure]) -> str:
    """Describe the first failure with its place, and name those that it does not explain."""
    cause, *others = failures
    assert cause.index is not None
    place = cause.traceback or RankStack.parse(folder.stack(cause.index)).text()
    later = [
        f"Then rank {failure.index} {failure.ending()}"
        for failure in others
        if not failure.is_consequence and failure.ending() != cause.ending()
    ]
    parts = [f"Rank {cause.index} {cause.ending()}", place, "\n".join(later)]
    return "\n\n".join(part.rstrip() for part in parts if part)


def describe_overdue(folder: Folder, job: LocalJob, running: list[int]) -> str:
    """Describe the ranks at the time limit. Those that may only wait for the others come last."""
    # Rank 0 stays for the others after it has returned.
    late = [rank for rank in running if not folder.has(RESULT, rank)] or running
    ranks_by_stack = grouped((RankStack.parse(folder.stack(rank)), rank) for rank in late)
    stacks = sorted(ranks_by_stack, key=lambda stack: (not stack.main, stack.is_waiting))

    headline = f"time_limit={job.time_limit:g} s has passed, and {name_ranks(late)} did not finish."
    if stacks[0].main:
        first = name_ranks(ranks_by_stack[stacks[0]]).capitalize()
        headline += f" {first} stood at {stacks[0].place()}."
    parts = [headline]
    for stack in stacks:
        text = stack.text() or "gave no stack; it may still have been starting."
        parts.append(f"{name_ranks(ranks_by_stack[stack]).capitalize()}:\n{text}")
    returned = [rank for rank in range(len(job.ranks)) if rank not in late]
    if returned:
        parts.append(f"{name_ranks(returned).capitalize()} had returned.")
    return "\n\n".join(parts)
