"""Steps that some ranks take before the others: `master_first()` and `requeue()`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mlenv.core.values import Environment
from mlenv.errors import MlenvError, NotSetError
from mlenv.launchers.slurm import job_reference
from mlenv.registry.getters import get_local_rank_optional, is_master
from mlenv.runtime.collectives import barrier, broadcast
from mlenv.runtime.helpers import has_peers
from mlenv.runtime.session import open_session
from mlenv.runtime.stopping import current_stop

if TYPE_CHECKING:
    from mlenv.runtime.long_waits import Awaited

_TIME_TO_REQUEUE = 60.0


def _long_barrier(awaited: Awaited) -> None:
    from mlenv.runtime.companion import Companion

    session = open_session()
    if session and session.is_live() and isinstance(session.companion, Companion):
        session.companion.waiter.wait(awaited)
    barrier()  # which fails if that wait has ended because a rank has gone


@contextlib.contextmanager
def master_first(local: bool = False) -> Iterator[None]:
    """Run the block on rank 0, or with `local=True` on each local rank 0, before the others."""
    if not has_peers("master_first()"):
        yield
        return
    if local and get_local_rank_optional() is None:
        raise NotSetError("master_first(local=True) needs the local rank. Set LOCAL_RANK.")
    first = get_local_rank_optional() == 0 if local else is_master()
    if not first:
        _long_barrier("local masters" if local else "master")
    yield
    # Skipped on an exception: the others must not go on with what the master left half done.
    if first:
        _long_barrier("local masters" if local else "master")


def requeue() -> bool:
    """Wait for every rank, then have Slurm run the job again. False if there is no Slurm job."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()  # Slurm may end this process at any moment from here
    if has_peers("requeue()"):
        _long_barrier("all")
    stop = current_stop()
    if not stop.is_requeued:
        stop.is_requeued, refusal = broadcast(_ask_slurm() if is_master() else (False, ""))
        if refusal:
            raise MlenvError(refusal)
    return stop.is_requeued


def _ask_slurm() -> tuple[bool, str]:
    if (job := job_reference(Environment(os.environ))) is None:
        return False, ""
    try:
        answer = subprocess.run(
            ["scontrol", "requeue", job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_TO_REQUEUE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, f"Cannot ask Slurm to requeue job {job}: {error}. Submit it again by hand."
    # Below 0, the requeue itself has ended scontrol, along with the job.
    if answer.returncode <= 0:
        return True, ""
    return False, (
        f"Slurm refuses to requeue job {job}: {(answer.stderr or answer.stdout).strip()}. Only a "
        "batch job can be requeued, and on some sites it needs `#SBATCH --requeue`."
    )
