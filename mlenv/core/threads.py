"""Background threads, and how their faults are reported.

No thread is a subclass of `Thread`, whose private names could clash.
"""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable
from typing import Generic

from mlenv.core.fields import T
from mlenv.core.printing import say


def say_failure(part: str, error: Exception, loss: str) -> None:
    """Report a fault of mlenv's own, which the job survives."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"
    say(f"mlenv: the {part} has failed ({cause}), so {loss}. Please report this.")


def start_thread(
    name: str, work: Callable[[], object], loss: str, release: Callable[[], object] | None = None
) -> threading.Thread:
    """Run `work` in a daemon thread, for whose result nobody waits.

    Args:
        name: the thread's, after `mlenv-`.
        work: what it does.
        loss: what the user is told to have lost if `work` raises.
        release: is called in that case too, to free whoever depends on the thread.
    """

    def run() -> None:
        try:
            work()
        except Exception as error:
            say_failure(f"{name} thread", error, loss)
            if release is not None:
                release()

    thread = threading.Thread(target=run, name=f"mlenv-{name}", daemon=True)
    thread.start()
    return thread


class Task(Generic[T]):
    """Runs `work` in a daemon thread, since torch's calls can ignore timeouts and signals.

    Unlike a `Future`, it lets go of what it hands over, which may hold a store and so its port.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.done = threading.Event()
        self.errors: list[Exception] = []  # at most one
        self._results: list[T] = []
        self.thread = threading.Thread(
            target=self._run, args=[work], name="mlenv-task", daemon=True
        )
        self.thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._results.append(work())
        except Exception as error:
            self.errors.append(error)
        self.done.set()

    def result(self) -> T:
        """Return what `work` returned, or raise its error. Call this once, after `done` is set."""
        if self.errors:
            raise self.errors.pop()
        return self._results.pop()
