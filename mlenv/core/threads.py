"""Background threads, and how their faults are reported.

No thread is a subclass of `Thread`, whose private names could clash.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Generic

from mlenv.core.fields import T
from mlenv.core.printing import say
from mlenv.core.process import after_fork

# By name, since gevent may replace them in the module later.
_start_new_thread = _thread.start_new_thread
_get_ident = _thread.get_ident
new_lock = _thread.allocate_lock

running_threads: set[int] = set()  # their ids, as `threading.get_ident()` gives them
after_fork(running_threads.clear)


def say_failure(part: str, error: Exception, loss: str) -> None:
    """Report a fault of mlenv's own, which the job survives."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"
    say(f"mlenv: the {part} has failed ({cause}), so {loss}. Please report this.")


def _run(
    name: str, work: Callable[[], object], loss: str, release: Callable[[], object] | None
) -> None:
    try:
        work()
    except Exception as error:
        say_failure(f"{name} thread", error, loss)
        if release is not None:
            release()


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
    run = functools.partial(_run, name, work, loss, release)
    thread = threading.Thread(target=run, name=f"mlenv-{name}", daemon=True)
    thread.start()
    return thread


class HiddenThread:
    """As `start_thread()`, but the program does not notice it.

    The watch also runs in programs that have never heard of it. Some wait until
    `threading.active_count()` is 1, join every thread, or block a signal in order to wait for it.
    So this is a thread of the `_thread` module, which starts with all signals blocked.

    Raises:
        RuntimeError: No thread can be started, as while the interpreter exits.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        loss: str,
        release: Callable[[], object] | None = None,
    ) -> None:
        self.native_id: int | None = None
        self._ident: int | None = None
        self._while_running = new_lock()
        self._while_running.acquire()
        with _signals_blocked():
            _start_new_thread(self._live, (functools.partial(_run, name, work, loss, release),))

    def _live(self, run: Callable[[], None]) -> None:
        self._ident = _get_ident()
        self.native_id = _thread.get_native_id()
        running_threads.add(self._ident)
        try:
            run()
        finally:
            running_threads.discard(self._ident)
            self._while_running.release()

    def is_alive(self) -> bool:
        return self._while_running.locked()

    def join(self, seconds: float) -> None:
        """Wait up to `seconds` for the work to end. In the thread itself, return at once."""
        if self._ident != _get_ident() and self._while_running.acquire(timeout=seconds):
            self._while_running.release()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block the signals that come from outside, for a new thread to inherit that."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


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
