"""The time that ranks have to meet, which `mlenv run` can cut short.

After a rank's failure the launcher sends the others SIGTERM. With `stop_on(SIGTERM)` that is only
a request, and looks the same as a preemption, after which the ranks can still meet. So the launcher
also makes a file, once they no longer can.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from mlenv.core.waiting import Deadline
from mlenv.detection.torchrun import CALLED_OFF
from mlenv.errors import RendezvousError


def is_called_off() -> bool:
    """Tell whether `mlenv run` has said that the ranks can no longer meet."""
    return os.path.exists(os.environ.get(CALLED_OFF, ""))


class MeetingDeadline(Deadline):
    """A deadline that passes early if the launcher calls the meeting off."""

    def left(self) -> float:
        if super().left() > 0 and is_called_off():
            self.seconds = round(self.elapsed(), 1)  # which errors quote as the time waited
        return super().left()


@contextlib.contextmanager
def explaining_a_call_off() -> Iterator[None]:
    """Say in a `RendezvousError` why its deadline was short, and that another rank failed first."""
    try:
        yield
    except RendezvousError as error:
        if is_called_off():
            error.args = (f"The launcher is ending the ranks; see its output. {error}",)
            error.is_consequence = True
        raise
