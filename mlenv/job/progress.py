"""When a rank last made progress: began an operation, or passed a new step to `should_stop()`.

Having run Python is no progress, since a DataLoader that waits for ever wakes every few seconds.
Only in a rank that holds a CUDA graph does it count, since a replay passes by torch's counts.
"""

from __future__ import annotations

import gc
import time

from mlenv.job.stop_requests import START, requests
from mlenv.runtime import torch, torch_private

_SHORTEST_PAUSE = 0.5  # between two looks at the recorder's counts
_PAUSES_IN_IDLE_TIME = 10
_PAUSE_FOR_EACH_SECOND = 1000  # that a look has taken. That grows with each group ever made


class Progress:
    """Compares a rank's counts from one sample to the next."""

    def __init__(self) -> None:
        self.first_at = 0.0  # a Unix time, once there has been any
        self._counts: object = None
        self._changed_at: float | None = None
        self._recorders_counts: object = None
        self._asked_recorder_at = 0.0
        self._least_pause = _SHORTEST_PAUSE
        self._worked_at = 0.0  # when the thread last ran, other than in a wait for a DataLoader

    def sample(self, now: float, *, has_worked: bool) -> None:
        if has_worked:
            self._worked_at = now
        collectives = torch_private.collective_counts()
        position = requests.steps.position
        if collectives is None:
            self._changed_at = None
        elif (collectives, position) != self._counts:
            self._changed_at = now
            self._asked_recorder_at = now
        self._counts = (collectives, position)
        if not self.first_at and (any(collectives or ()) or position != START):
            self.first_at = time.time()
        pause = max(self._least_pause, (self.idle(now) or 0.0) / _PAUSES_IN_IDLE_TIME)
        if now - self._asked_recorder_at >= pause:
            self._ask_recorder(now)

    def look_closely(self, now: float) -> None:
        """Find the progress that takes long to find, before a limit is applied."""
        self._ask_recorder(now)
        if self._changed_at is not None and self._worked_at > self._changed_at and _holds_graph():
            self._changed_at = self._worked_at

    def _ask_recorder(self, now: float) -> None:
        """Add what the groups' counts miss: NCCL's sends, and groups that torch does not list."""
        start = time.thread_time()
        counts = torch_private.recorders_counts()
        cost = time.thread_time() - start
        self._least_pause = max(_SHORTEST_PAUSE, cost * _PAUSE_FOR_EACH_SECOND)
        has_changed = self._recorders_counts not in (None, counts)
        if has_changed and self._changed_at is not None:
            self._changed_at = now
        self._recorders_counts = counts
        self._asked_recorder_at = now

    def idle(self, now: float) -> float | None:
        """Return the seconds since the last progress, or None if some backend keeps no count."""
        return None if self._changed_at is None else now - self._changed_at


def _holds_graph() -> bool:
    """Tell whether a CUDA graph exists. An instance refers to its class."""
    kind = torch.cuda.CUDAGraph
    return any(type(each) is kind for each in gc.get_referrers(kind))
