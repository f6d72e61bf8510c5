"""When a rank last made progress: began a collective, or passed a new step to `should_stop()`.

Having run Python is no progress, since a DataLoader that waits for ever wakes every few seconds.
"""

from __future__ import annotations

import time

from mlenv.job.stop_requests import requests
from mlenv.runtime import torch_private


class Progress:
    """Compares a rank's counts from one sample to the next."""

    def __init__(self) -> None:
        self._counts: object = None
        self._changed_at: float | None = None
        self._changed_at_unix_time = 0.0

    def sample(self, now: float, transfers_seen: int) -> None:
        """Look again. Torch does not count a pipeline's sends and receives, so the sampler does."""
        collectives = torch_private.collective_counts()
        counts = (collectives, requests.steps.position, transfers_seen)
        if collectives is None:
            self._changed_at = None
        elif counts != self._counts:
            self._changed_at = now
            self._changed_at_unix_time = time.time()
        self._counts = counts

    def ask_recorder(self, now: float) -> None:
        """Add what the counts miss: NCCL's sends, and groups that torch does not list (torchft's).

        That is too slow for each sample.
        """
        began = torch_private.last_recorded_start()
        if self._changed_at is not None and began > self._changed_at_unix_time:
            # Counted from the last progress, since the time up to now may include a suspension.
            self._changed_at = min(now, self._changed_at + began - self._changed_at_unix_time)
            self._changed_at_unix_time = began

    def idle(self, now: float) -> float | None:
        """Return the seconds since the last progress, or None if some backend keeps no count."""
        return None if self._changed_at is None else now - self._changed_at
