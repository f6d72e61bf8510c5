"""Threads that the watched program does not notice.

The problem: the watch also runs in programs that have never heard of it. Some wait until
`threading.active_count()` is 1, join every thread, or block a signal in order to wait for it.

What does not work: a daemon `Thread` is counted and listed like any other, so those would wait for
ever. It would also receive the signals that the program has blocked, and die of them.

The solution: a thread of the `_thread` module, which starts with all signals blocked.
"""

from __future__ import annotations

import _thread
import contextlib
import signal
from collections.abc import Callable, Iterator

from mlenv.core.process import after_fork
from mlenv.core.threads import say_failure

# By name, since gevent may replace them in the module later.
_start_new_thread = _thread.start_new_thread
_get_ident = _thread.get_ident
new_lock = _thread.allocate_lock

running_threads: set[int] = set()  # their ids, as `threading.get_ident()` gives them
after_fork(running_threads.clear)


class HiddenThread:
    """Runs `work`. If that raises, it says that the job goes on with `loss`, and calls `release`.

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
            _start_new_thread(self._run, (name, work, loss, release))

    def _run(
        self, name: str, work: Callable[[], object], loss: str, release: Callable[[], object] | None
    ) -> None:
        self._ident = _get_ident()
        self.native_id = _thread.get_native_id()
        running_threads.add(self._ident)
        try:
            work()
        except Exception as error:
            say_failure(f"{name} thread", error, loss)
            if release is not None:
                release()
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
