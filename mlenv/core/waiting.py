"""Waiting under a deadline. Choose by what is awaited:

- `poll()`: something that is quick to look at, such as a file or a process. It returns a boolean.
- `wait_for()`: a call that may block for ever, such as one into torch.
- `wait_until()`: something that can itself be awaited for a moment, such as an `Event`.

The last two raise `Overdue`, and tell the user what a long wait is for. Ctrl-C ends all three.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from mlenv.core.fields import T
from mlenv.core.threads import Task

FIRST_REPORT = 10.0  # seconds; the next reports come after 30, 70, 150 and so on
_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.05
_TIME_TO_RETURN = 0.2  # for a call that has been interrupted

# Returns what is awaited, as the second half of a sentence; None to say nothing this time.
Describe = Callable[[], str | None]


class Overdue(Exception):
    """The deadline has passed."""


class Deadline:
    """A time limit that starts now. Several waits in a row can share one."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()
        self._next_report = FIRST_REPORT

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def left(self) -> float:
        """Return the seconds that remain, which are negative once the deadline has passed."""
        return self.seconds - self.elapsed()

    def report_if_due(self, describe: Describe) -> None:
        """Print what is awaited, at growing intervals, so that no long wait is silent."""
        if self.elapsed() < self._next_report or self.left() <= 0:
            return
        self._next_report = 2 * self._next_report + FIRST_REPORT
        if text := describe():
            sys.stderr.write(f"mlenv: after {self.elapsed():.0f} s of {self.seconds:g}, {text}\n")
            sys.stderr.flush()


def poll(condition: Callable[[], object], seconds: float | None) -> bool:
    """Tell whether `condition` came true within `seconds`. None means no limit.

    It is asked less often as time passes, so a short wait ends promptly and a long one is cheap.
    """
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if seconds is not None and waited > seconds:
            return False
        time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE))
    return True


def wait_until(
    has_happened: Callable[[float], object],
    deadline: Deadline,
    describe: Describe | None = None,
    grace: float = 0.0,
) -> None:
    """Return once `has_happened` is true. It should block for the seconds that it is given.

    Raises:
        Overdue: the deadline passed `grace` seconds ago.
    """
    while not has_happened(_LONGEST_PAUSE):
        if deadline.left() + grace <= 0:
            raise Overdue
        if describe is not None:
            deadline.report_if_due(describe)


def wait_for(
    work: Callable[[], T],
    deadline: Deadline,
    describe: Describe | None = None,
    *,
    grace: float = 0.0,
    interrupt: Callable[[], None] | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> T:
    """Run `work` in a thread, and return its result or raise its error.

    Args:
        work: a call that may ignore its own timeout, and signals.
        deadline: when to give up.
        describe: what to tell the user if the wait is long.
        grace: seconds beyond the deadline, in which `work` may still fail with a better error.
        interrupt: makes `work` return once the wait is given up. A thread that comes back from
            torch while the interpreter exits aborts the process.
        meanwhile: is called in the waiting thread, about 20 times a second.

    Raises:
        Overdue: the time is up.
    """
    task = Task(work)

    def is_done(pause: float) -> bool:
        if meanwhile is not None:
            meanwhile()
        return task.done.wait(pause)

    try:
        wait_until(is_done, deadline, describe, grace)
    except BaseException:
        if interrupt is not None:
            interrupt()
            task.done.wait(_TIME_TO_RETURN)
        raise
    return task.result()
