"""When a rank last made progress: began a collective, or passed a new step to `should_stop()`.

Having run Python is no progress, since a DataLoader that waits for ever wakes every few seconds.
"""

from __future__ import annotations

from mlenv.job.stop_requests import requests
from mlenv.runtime import torch_private


class Progress:
    """Compares a rank's counts from one sample to the next."""

    def __init__(self) -> None:
        self._counts: object = None
        self._changed_at: float | None = None

    def sample(self, now: float, transfers_seen: int) -> None:
        """Look again. Torch does not count a pipeline's sends and receives, so the sampler does."""
        collectives = torch_private.collective_counts()
        counts = (collectives, requests.steps.position, transfers_seen)
        if collectives is None:
            self._changed_at = None
        elif counts != self._counts:
            self._changed_at = now
        self._counts = counts

    def idle(self, now: float) -> float | None:
        """Return the seconds since the last progress, or None if some backend keeps no count."""
        return None if self._changed_at is None else now - self._changed_at
