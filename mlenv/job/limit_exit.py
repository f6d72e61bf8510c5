"""How a rank ends at a limit: it leaves the cause and its stacks, and exits at once."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from mlenv.core.printing import flush, say
from mlenv.core.threads import Task
from mlenv.errors import STALL_STATUS
from mlenv.job.messages import Exit

_TIME_TO_FLUSH = 0.5
_MOST_STACKS = 4  # ranks that print theirs

stack_file = ""  # where `mlenv run` takes this rank's stacks, if it does


def exit_at_limit(order: Exit, rank: int) -> NoReturn:
    """End this rank at once with status 124. An exception would not reach it in a collective."""

    def leave_evidence() -> None:
        with contextlib.suppress(KeyError, OSError, ValueError):
            Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(_for_launcher(order))
        with contextlib.suppress(OSError):
            _leave_stacks(order, rank)
        flush(sys.stdout, sys.stderr)

    # In a thread, since the file system or the streams may be what hangs.
    with contextlib.suppress(RuntimeError):
        Task(leave_evidence).done.wait(_TIME_TO_FLUSH)
    os._exit(STALL_STATUS)


def _leave_stacks(order: Exit, rank: int) -> None:
    at_fault = order.ranks_at_fault.split() or ["0"]
    if stack_file:
        with open(stack_file, "a") as file:
            faulthandler.dump_traceback(file)
    elif str(rank) in at_fault[:_MOST_STACKS]:
        say(f"The stacks of rank {rank}:")
        faulthandler.dump_traceback(2)


def _for_launcher(order: Exit) -> str:
    """Return torchrun's error file. Without it a launcher would blame the rank that exits first."""
    details = {
        "py_callstack": order.cause,
        "timestamp": str(int(time.time())),
        "ranks_at_fault": [int(rank) for rank in order.ranks_at_fault.split()],
        "stalled_seconds": order.seconds,
    }
    return json.dumps({"message": {"message": order.cause, "extraInfo": details}})
