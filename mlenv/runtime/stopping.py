"""Stopping together."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING

from mlenv.registry.job_clock import get_time_left
from mlenv.registry.state import state
from mlenv.registry.torch_bridge import traceable
from mlenv.runtime import handlers as signal_handling
from mlenv.runtime.collectives import all_gather, any_rank
from mlenv.runtime.helpers import has_peers
from mlenv.runtime.options import seconds

if TYPE_CHECKING:
    from mlenv.runtime.companion import Companion
    from mlenv.runtime.stop_agreement import Agreement


class Stop:
    """This process's requests. It outlasts `shutdown()`, so that the reason can still be read."""

    def __init__(self) -> None:
        self.handlers = signal_handling.Handlers(self.request)
        self.time_left: float | None = None
        self.agreement: Agreement | None = None
        self.requested: str | None = None
        self.reason: str | None = None  # once `should_stop()` has been true
        self.is_requeued = False

    def request(self, reason: str) -> None:
        if self.requested is None:
            self.requested = reason
            if agreement := self.agreement:
                agreement.request(reason)

    def tick(self) -> None:
        if self.time_left is not None and self.requested is None:
            left = get_time_left()
            if left is not None and left < self.time_left:
                self.request(f"less than {self.time_left:g} s left")

    def handle(self, rank: int, message: object) -> None:
        pass

    def close(self) -> None:
        self.handlers.restore()
        self.agreement = self.time_left = None


def current_stop() -> Stop:
    stop = state.stop
    return stop if isinstance(stop, Stop) else state.begin_stop(Stop())


def begin(companion: Companion | None) -> None:
    """Start afresh for a new session, but keep a request that has not yet led to a stop."""
    stop = current_stop()
    if stop.reason is not None:
        stop.requested, stop.reason, stop.is_requeued = None, None, False
    if companion is not None:
        stop.agreement = companion.agreement
        companion.add(stop)
        if stop.requested is not None:
            stop.agreement.request(stop.requested)


def stop_on(*signals: int, time_left: float | timedelta | None = None) -> None:
    """Make these signals, or less than `time_left` of the job's time, a request to stop."""
    numbers, margin = signal_handling.checked(signals), seconds("time_left", time_left)
    stop = current_stop()
    for number in numbers:
        stop.handlers.add(number)
    if margin is not None:
        get_time_left()  # only the first call can wait for Slurm
        stop.time_left = margin


def request_stop(reason: str = "requested") -> None:
    """Ask every rank to stop. Safe on any thread, and in a signal handler."""
    current_stop().request(str(reason))


def should_stop() -> bool:
    """Turn true at the same call on every rank, soon after a request. All call it equally often."""
    stop = current_stop()
    if (agreement := stop.agreement) is not None:
        agreement.calls += 1
        if agreement.calls >= agreement.gate and agreement.has_come() and agreement.decision:
            stop.reason = agreement.decision.reason
    elif stop.reason is None:
        stop.reason = _agree_by_all_reduce(stop)
    return stop.reason is not None


def _agree_by_all_reduce(stop: Stop) -> str | None:
    stop.tick()
    requested = stop.requested
    if not has_peers("should_stop()"):
        return None if requested is None else f"{requested} on rank 0"
    if not any_rank(requested is not None):
        return None
    rank, first = next(each for each in enumerate(all_gather(requested)) if each[1] is not None)
    return f"{first} on rank {rank}"


@traceable
def get_stop_reason() -> str | None:
    """Return the first request's reason and rank; None until `should_stop()` has been true."""
    return current_stop().reason


def _after_fork() -> None:
    if isinstance(stop := state.stop, Stop):
        stop.agreement = None
        stop.handlers.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
