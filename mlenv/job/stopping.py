"""Stopping together, and having Slurm run the job again."""

from __future__ import annotations

import contextlib
import operator
import signal
import sys
import threading
from collections.abc import Callable
from datetime import timedelta

from mlenv.core.printing import flush
from mlenv.errors import ConfigError, MlenvError, call_site
from mlenv.job import worker_requests
from mlenv.job.stop_requests import requests
from mlenv.registry.children import is_child_of_rank
from mlenv.registry.compiling import traceable
from mlenv.registry.getters import is_master
from mlenv.registry.state import state
from mlenv.runtime import slurm_job, torch
from mlenv.runtime.options import seconds
from mlenv.runtime.session import has_peers, open_session
from mlenv.values.collectives import all_gather, barrier, broadcast
from mlenv.values.eager import eager
from mlenv.values.transport import Peers


def stop_on(*signals: int, time_left: float | timedelta | None = None) -> None:
    """Make signals, or the end of the job's time, a request to stop. See `should_stop()`.

    A handler that the program had set is still called. `shutdown()` undoes all this.

    Args:
        *signals: Such as `signal.SIGTERM`. A DataLoader's workers then survive them too.
        time_left: Ask to stop once `get_time_left()` is less than this many seconds.

    Raises:
        ConfigError: A signal cannot be handled, `time_left` is no positive time, or signals are
            given outside the main thread.

    Example:
        env.stop_on(signal.SIGTERM, signal.SIGUSR1, time_left=300)
    """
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
    """Ask every rank to stop. See `should_stop()`.

    It is safe on any thread, in a signal handler, and in a DataLoader's worker.

    Args:
        reason: What `get_stop_reason()` will say, unless another request came first.
    """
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
    """Tell whether to stop now. It turns true at the same step on every rank, soon after a request.

    Requests come from `stop_on()` and `request_stop()`. A new step also counts as progress, for
    `init(progress_limit=...)`.

    Args:
        step: The job's own count. Without it, every rank must call this equally often.

    Raises:
        ConfigError: `step` is no whole number.
        NotSetError: There are several ranks, and no process group.
        RendezvousError: The master has stopped answering while the ranks agree.

    Example:
        for step, batch in enumerate(loader):
            train(batch)
            if env.should_stop(step):
                save_checkpoint()
                break
    """
    global _untraced_should_stop
    if "torch._dynamo" not in sys.modules:
        return _should_stop(step)
    if _untraced_should_stop is None:
        # As `eager` does, but only once: this is called on every step.
        _untraced_should_stop = sys.modules["torch"].compiler.disable(_should_stop)
    return _untraced_should_stop(step)


_untraced_should_stop: Callable[[int | None], bool] | None = None


def _should_stop(step: int | None) -> bool:
    if step is not None and (type(step) is not int or not -(2**63) < step < 2**63):
        step = _as_step(step)
    session = open_session()
    is_new = requests.steps.advance(step)
    if requests.reason is not None:
        return True
    if session and session.job and session.job.monitor.is_linked:
        requests.reason = session.job.monitor.agreement.reason()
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


@eager
def _agree_by_all_reduce() -> str | None:
    """Return the reason of the first rank that has one. This is for ranks that are not linked."""
    requests.poll()
    requested = requests.requested
    peers = Peers("should_stop()", None)
    is_asking = int(requested is not None)
    if not peers.reduce(torch.tensor([is_asking], device=peers.device()), "sum").item():
        return None
    rank, first = next(each for each in enumerate(all_gather(requested)) if each[1] is not None)
    return f"{first} on rank {rank}"


@traceable
def get_stop_reason() -> str | None:
    """Return the first request's reason and rank; None until `should_stop()` has been true."""
    return requests.reason


@eager
def requeue() -> bool:
    """Wait for every rank, then have Slurm run the job again. Call it after saving.

    Returns:
        Whether Slurm will. False where there is no Slurm job, or somebody has cancelled it.

    Raises:
        MlenvError: Slurm refuses, as for a job that is no batch job.
        NotSetError: There are several ranks, and no process group.

    Example:
        if env.should_stop(step):
            save_checkpoint()
            env.requeue()
    """
    flush(sys.stdout, sys.stderr)  # Slurm may end this process at any moment from here
    are_together = has_peers("requeue()") and _meet_all()
    if requests.is_requeued:
        return True
    if are_together:
        will_run, refusal = broadcast(_ask_slurm() if is_master() else (False, ""))
    else:
        will_run, refusal = _ask_slurm()
    requests.is_requeued = will_run
    if refusal:
        raise MlenvError(refusal)
    return will_run


def _meet_all() -> bool:
    """Wait for every rank. False if one has left, after which no collective can end."""
    from mlenv.job.messages import Awaited
    from mlenv.job.running import long_wait

    with long_wait("requeue()", Awaited.ALL) as have_some_left:
        if not have_some_left:
            barrier()  # which fails after a crash, or a broken job would requeue itself for ever
    return not have_some_left


def _ask_slurm() -> tuple[bool, str]:
    """Return whether the job will run again, and why Slurm refuses, if it does."""
    try:
        return slurm_job.ask_for_requeue(), ""
    except MlenvError as refusal:
        return False, str(refusal)
