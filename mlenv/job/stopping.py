"""Stopping together, and having Slurm run the job again."""

from __future__ import annotations

import contextlib
import operator
import signal
import sys
import threading
from datetime import timedelta

from mlenv.core.threads import flush
from mlenv.errors import ConfigError, MlenvError, call_site
from mlenv.job import worker_requests
from mlenv.job.stop_requests import requests
from mlenv.registry import slurm_job
from mlenv.registry.children import is_child_of_rank
from mlenv.registry.compiling import traceable
from mlenv.registry.getters import is_master
from mlenv.registry.state import state
from mlenv.runtime import torch
from mlenv.runtime.options import seconds
from mlenv.runtime.session import has_peers, open_session
from mlenv.values.collectives import all_gather, barrier, broadcast, wait_long
from mlenv.values.transport import Peers


def stop_on(*signals: int, time_left: float | timedelta | None = None) -> None:
    """Make these signals, or less than `time_left` of the job's time, a request to stop."""
    usable = {each for each in signal.Signals if each.name not in ("SIGKILL", "SIGSTOP")}
    for number in signals:
        if not isinstance(number, int) or isinstance(number, bool) or number not in usable:
            raise ConfigError(
                f"stop_on() at {call_site()} got {number!r}, which is no signal that can be "
                "handled. Pass one such as signal.SIGUSR1."
            )
    if signals and threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            f"stop_on() at {call_site()} sets signal handlers. Call it in the main thread."
        )
    margin = seconds("time_left", time_left)
    for number in signals:
        requests.listen(signal.Signals(number))
    if margin is not None:
        slurm_job.get_time_left()  # only the first call can wait for Slurm
        requests.time_left = margin


def request_stop(reason: str = "requested") -> None:
    """Ask every rank to stop. Safe on any thread, in a signal handler or a DataLoader worker."""
    requests.request(str(reason))
    if not (_is_loaders_worker() or is_child_of_rank()):
        return
    if not worker_requests.send(str(reason)):
        state.warn_once(
            "request_stop() cannot reach the rank from a child that multiprocessing has not "
            "started. Call it in the rank, or send the rank a signal that stop_on() was given."
        )


def _is_loaders_worker() -> bool:
    """Tell whether this is a DataLoader's worker, whose parent need not have called `init()`."""
    loaders = sys.modules.get("torch.utils.data")
    return state.session is None and loaders is not None and loaders.get_worker_info() is not None


def should_stop(step: int | None = None) -> bool:
    """Turn true at the same step on every rank, soon after a request.

    `step` is the job's own count. Without it, every rank must call this equally often.
    """
    if step is not None and (type(step) is not int or not -(2**63) < step < 2**63):
        step = _as_step(step)
    session = open_session()
    is_new = requests.steps.advance(step)
    if requests.reason is not None:
        return True
    if session and session.monitor and session.monitor.is_linked:
        requests.reason = session.monitor.agreement.reason()
    elif not has_peers("should_stop()"):
        requests.poll()
        if requests.requested is not None:
            requests.reason = f"{requests.requested} on rank 0"
    elif is_new:
        requests.reason = _agree_by_all_reduce()
    return requests.reason is not None


def _as_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and abs(number := operator.index(step)) < 2**63:
            return number
    raise ConfigError(
        f"should_stop({step!r}) at {call_site()} got no step. Pass the job's count as an int."
    )


def _agree_by_all_reduce() -> str | None:
    requests.poll()
    requested = requests.requested
    peers, is_asking = Peers("should_stop()", None), int(requested is not None)
    if not peers.reduce(torch.tensor([is_asking], device=peers.device()), "sum").item():
        return None
    rank, first = next(each for each in enumerate(all_gather(requested)) if each[1] is not None)
    return f"{first} on rank {rank}"


@traceable
def get_stop_reason() -> str | None:
    """Return the first request's reason and rank; None until `should_stop()` has been true."""
    return requests.reason


def requeue() -> bool:
    """Wait for every rank, then have Slurm run the job again. Tell whether it will.

    False where there is no Slurm job, or where somebody has cancelled it.
    """
    flush(sys.stdout, sys.stderr)  # Slurm may end this process at any moment from here
    # Where a rank has left, no collective can end. Then each of the others asks for itself.
    is_whole = has_peers("requeue()") and not wait_long("requeue()", "all")
    if is_whole:
        barrier()  # which fails after a crash, or a broken job would requeue itself for ever
    if not requests.is_requeued:
        answer = _ask_slurm() if is_master() or not is_whole else (False, "")
        requests.is_requeued, refusal = broadcast(answer) if is_whole else answer
        if refusal:
            raise MlenvError(refusal)
    return requests.is_requeued


def _ask_slurm() -> tuple[bool, str]:
    try:
        return slurm_job.ask_for_requeue(), ""
    except MlenvError as refusal:
        return False, str(refusal)
