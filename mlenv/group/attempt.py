"""One call of `init_process_group`, in a thread, since torch can neither time nor interrupt it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from mlenv.errors import RendezvousError
from mlenv.group.teardown import destroy_group
from mlenv.group.torch_world import forget_failed_groups
from mlenv.registry.state import state, usable_group
from mlenv.rendezvous.echoes import is_broken_connection
from mlenv.rendezvous.waiting import Deadline, Overdue, wait_until

_TIME_TO_RETURN = 0.3


class Attempt:
    """`disconnect` should make the call fail if it is waiting for the store."""

    def __init__(
        self,
        make_group: Callable[[], None],
        disconnect: Callable[[], None],
        settings: object = None,
    ) -> None:
        self.settings = settings
        self._disconnect = disconnect
        self._error: Exception | None = None
        self._is_suspended = False
        self._finished_group: dist.ProcessGroup | None = None
        self._lock, self._done = threading.Lock(), threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(make_group,), name="mlenv-rendezvous", daemon=True
        )
        forget_failed_groups()
        self._thread.start()

    def _run(self, make_group: Callable[[], None]) -> None:
        try:
            make_group()
        except Exception as error:
            self._error = error
        with self._lock:
            self._done.set()
            self._hide_group()

    def _hide_group(self) -> None:
        if self._is_suspended and self._done.is_set() and self._error is None:
            self._finished_group, dist.group.WORLD = dist.group.WORLD, None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self, deadline: Deadline, describe: Callable[[], str]) -> None:
        """Return once the default group stands. Raise torch's error, or `Overdue`."""
        with self._lock:
            self._is_suspended = False
            self._show_group()
        wait_until(self._done.wait, deadline, describe)
        if self._error is not None:
            raise self._error

    def _show_group(self) -> None:
        if self._finished_group is not None and dist.group.WORLD is None:
            dist.group.WORLD, self._finished_group = self._finished_group, None

    def suspend(self) -> None:
        """Leave it to the next `init()`. Should it finish before, nobody else sees its group."""
        with self._lock:
            self._is_suspended = True
            self._hide_group()
        state.keep_attempt(self)

    def abandon(self) -> None:
        """Make sure that the call leaves no group, now or later."""
        others = usable_group() if self._is_suspended else None
        self._disconnect()
        self._thread.join(_TIME_TO_RETURN)
        if self._thread.is_alive():
            # It waits for a peer itself. Should that ever answer, the thread ends as torch's C++
            # returns, before the group is put in place.
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        self._show_group()
        if usable_group() is not others:
            destroy_group(failed=True)
        self._error = None  # its traceback holds the store
        forget_failed_groups()


@contextlib.contextmanager
def explained(
    rank: int, deadline: Deadline, awaited: str, advice: str, check: str
) -> Iterator[Callable[[], str]]:
    """Turn a failed wait into a `RendezvousError`. Yield what to say while it lasts."""
    try:
        yield lambda: f"rank {rank} is waiting for {awaited}"
    except (Overdue, RuntimeError) as error:
        traceback.clear_frames(error.__traceback__)  # which hold the store, and so its port
        if isinstance(error, Overdue) or deadline.left() <= 0:
            message = (
                f"Gave up after {deadline.seconds:g} s: rank {rank} was waiting for {awaited}."
            )
            raise RendezvousError(f"{message} {advice}.", check=check) from None
        message = f"torch failed while rank {rank} was waiting for {awaited}: {error}\n{advice}."
        raise RendezvousError(message, check=check, is_echo=is_broken_connection(error)) from error


def take_suspended(settings: object = None) -> Attempt | None:
    """Return the attempt that an earlier `init()` left, if it can go on with `settings`."""
    attempt = state.take_attempt()
    if not isinstance(attempt, Attempt):
        return None
    if settings is not None and attempt.settings == settings and not attempt.has_failed:
        return attempt
    attempt.abandon()
    return None


# A thread that comes back from torch while the interpreter exits aborts the process.
atexit.register(take_suspended)
