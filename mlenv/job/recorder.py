"""A rank's readings of torch's flight recorder, each of which holds the GIL for long."""

from __future__ import annotations

from mlenv.runtime import flight_recorder, torch_private
from mlenv.runtime.torch_private import Collective

_SECONDS_AN_ENTRY = 2e-4  # four times what it takes on an idle machine
_LATEST = 2000  # entries that are kept, beside the unfinished ones


def time_to_read() -> float:
    """Return the seconds that a reading may take, here and on any other rank of the job."""
    return flight_recorder.size() * _SECONDS_AN_ENTRY


class Recorder:
    """Reads again only if the recorder's counts have changed."""

    def __init__(self, since: float) -> None:
        self._since = since  # a Unix time. What is older belongs to an earlier group
        self._counts: object = None
        self._collectives: list[Collective] = []

    def collectives(self, *, may_read: bool) -> list[Collective]:
        """Return the latest and the unfinished ones, oldest first; none if that needs a reading."""
        if self._counts is None and not may_read:  # even the counts are slow after many groups
            return []
        counts = torch_private.recorders_counts()
        if counts == self._counts:
            return self._collectives
        if not may_read:
            self._counts = None
            return []
        found = torch_private.recorded_collectives(self._since)
        unfinished = [each for each in found[:-_LATEST] if not each.is_finished]
        self._collectives = unfinished + found[-_LATEST:]
        self._counts = counts
        return self._collectives
