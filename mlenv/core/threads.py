"""Background threads, and waits that end on time, on Ctrl-C, and never in silence.

No thread is a subclass of `Thread`, whose private names could clash.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, Generic

from mlenv.core.fields import T

FIRST_REPORT = 10.0


def say(text: str) -> None:
    """Write to the process's stderr, but not through `sys.stderr`: a stuck thread may hold that."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def flush(*streams: IO[str] | None) -> None:
    for stream in filter(None, streams):
        with contextlib.suppress(Exception):  # the program may have put anything there
            stream.flush()


def say_failure(part: str, error: Exception, loss: str) -> None:
    """Report a fault of mlenv's own, which the job survives."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"
    say(f"mlenv: the {part} has failed ({cause}), so {loss}. Please report this.")


def start_thread(
    name: str, work: Callable[[], object], loss: str, release: Callable[[], object] = bool
) -> threading.Thread:
    """Run `work` in a daemon thread. If it raises, say `loss` and `release` those who wait."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            say_failure(f"{name} thread", error, loss)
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
        self.thread = threading.Thread(None, self._run, "mlenv-task", [work], daemon=True)
        self.thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._results.append(work())
        except Exception as error:
            self.errors.append(error)
        self.done.set()

    def result(self) -> T:
        if self.errors:
            raise self.errors.pop()
        return self._results.pop()


def poll(condition: Callable[[], object], seconds: float | None) -> bool:
    """Tell whether `condition` came true in time. It is asked less often as time passes."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if seconds is not None and waited > seconds:
            return False
        time.sleep(min(0.0005 + waited / 10, 0.05))
    return True


class Overdue(Exception):
    """The deadline has passed."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()
        self._next_report = FIRST_REPORT

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def left(self) -> float:
        return self.seconds - self.elapsed()

    def report_if_due(self, describe: Callable[[], str | None]) -> None:
        if self.elapsed() >= self._next_report and self.left() > 0:
            self._next_report = 2 * self._next_report + FIRST_REPORT
            if text := describe():
                sys.stderr.write(
                    f"mlenv: after {self.elapsed():.0f} s of {self.seconds:g}, {text}\n"
                )
                sys.stderr.flush()


def wait_until(
    has_happened: Callable[[float], object],
    deadline: Deadline,
    describe: Callable[[], str | None] = lambda: None,
    grace: float = 0.0,
) -> None:
    """`has_happened` may block for the seconds that it is given."""
    while not has_happened(0.05):
        if deadline.left() + grace <= 0:
            raise Overdue
        deadline.report_if_due(describe)


def wait_for(
    work: Callable[[], T],
    deadline: Deadline,
    describe: Callable[[], str | None] = lambda: None,
    *,
    grace: float = 0.0,
    interrupt: Callable[[], None] | None = None,
    meanwhile: Callable[[], object] = bool,
) -> T:
    """Return the result of a `Task`.

    If the wait is given up, `interrupt` should make `work` return: a thread that comes back from
    torch while the interpreter exits aborts the process.
    """
    task = Task(work)
    try:
        wait_until(lambda pause: meanwhile() or task.done.wait(pause), deadline, describe, grace)
    except BaseException:
        if interrupt is not None:
            interrupt()
            task.done.wait(0.2)
        raise
    return task.result()
