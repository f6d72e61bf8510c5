"""Where the stacks of ranks that have crashed or held up the job go: their logs, or stderr."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from mlenv.core.wording import grouped, listed, name_ranks
from mlenv.errors import short_path
from mlenv.launch.processes.console import Console
from mlenv.launch.processes.output import launcher_line
from mlenv.launch.processes.stacks import without_thread_ids
from mlenv.launch.record.files import append_line

_MOST_ON_CONSOLE = 4


def append_to_log(path: str, rank: int, stack: str) -> bool:
    """Tell whether that has worked."""
    with contextlib.suppress(OSError):
        append_line(path, launcher_line(f"the stacks of rank {rank}:\n{stack}"))
        return True
    return False


def publish(stacks: Mapping[int, str], logs: Mapping[int, str], console: Console) -> None:
    """Put each rank's into its log. Without one, show those that differ, once each."""
    logged = [
        rank for rank in stacks if rank in logs and append_to_log(logs[rank], rank, stacks[rank])
    ]
    if logged:
        paths = listed([short_path(logs[rank]) for rank in logged], most=3)
        console.say(f"the stacks of {name_ranks(logged)} are in {paths}.")
    alike = grouped(
        (without_thread_ids(stacks[rank]), rank) for rank in stacks if rank not in logged
    )
    for ranks in list(alike.values())[:_MOST_ON_CONSOLE]:
        console.say(f"the stacks of {name_ranks(ranks)}:\n{stacks[ranks[0]]}")
