"""The supervisor's one way to wait. Threads do what blocks, and the main thread decides."""

from __future__ import annotations

import math
import queue
from collections.abc import Callable

from mlenv.core.threads import start_thread
from mlenv.core.waiting import Deadline

_LONGEST_PAUSE = 3600.0  # a queue takes no infinite timeout


class Abandoned(Exception):
    """The caller is gone, or one of the supervisor's threads has failed."""


class EventLoop:
    """A queue of handlers, which any thread may post and the main thread calls in order."""

    def __init__(self) -> None:
        self._handlers: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, handler: Callable[[], None]) -> None:
        self._handlers.put(handler)

    def abandon(self) -> None:
        """Have `run_until()` raise `Abandoned`, after the handlers that were posted before."""
        self.post(_raise_abandoned)

    def in_thread(self, work: Callable[[], object]) -> None:
        """Run `work` in the background. Nobody could supervise the ranks without it."""
        start_thread("supervisor", work, "the ranks are killed", self.abandon)

    def run_until(
        self,
        condition: Callable[[], bool],
        seconds: float | None = None,
        *,
        recheck: float = _LONGEST_PAUSE,
    ) -> bool:
        """Call handlers until `condition` is true, and tell whether it came true in time.

        It is asked after each handler. One that can change without an event needs `recheck`, the
        seconds after which it is asked anyway.
        """
        deadline = Deadline(math.inf if seconds is None else seconds)
        while not condition():
            pause = max(0.0, min(deadline.left(), recheck))
            try:
                handler = self._handlers.get(timeout=pause)
            except queue.Empty:
                if deadline.left() <= 0:
                    return False
            else:
                handler()
        return True


def _raise_abandoned() -> None:
    raise Abandoned
