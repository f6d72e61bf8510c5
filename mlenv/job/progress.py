"""When a rank last made progress: began an operation, or passed a new step to `should_stop()`.

Having run Python is no progress, since a DataLoader that waits for ever wakes every few seconds.
"""

from __future__ import annotations

import time

from mlenv.job.stop_requests import START, requests
from mlenv.runtime import torch_private

_SHORTEST_PAUSE = 0.5  # between two looks at the recorder's counts
_PAUSES_IN_IDLE_TIME = 10


class Progress:
    """Compares a rank's counts from one sample to the next."""

    def __init__(self) -> None:
        self.first_at = 0.0  # a Unix time, once there has been any
        self._counts: object = None
        self._changed_at: float | None = None
        self._recorders_counts: object = None
        self._asked_recorder_at = 0.0

    def sample(self, now: float) -> None:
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
        pause = max(_SHORTEST_PAUSE, (self.idle(now) or 0.0) / _PAUSES_IN_IDLE_TIME)
        if now - self._asked_recorder_at >= pause:
            self.ask_recorder(now)

    def ask_recorder(self, now: float) -> None:
        """Add what the groups' counts miss: NCCL's sends, and groups that torch does not list."""
        counts = torch_private.recorders_counts()
        has_changed = self._recorders_counts not in (None, counts)
        if has_changed and self._changed_at is not None:
            self._changed_at = now
        self._recorders_counts = counts
        self._asked_recorder_at = now

    def idle(self, now: float) -> float | None:
        """Return the seconds since the last progress, or None if some backend keeps no count."""
        return None if self._changed_at is None else now - self._changed_at
