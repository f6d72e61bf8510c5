"""One call of `init_process_group`, in a thread, since torch can neither time nor interrupt it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from mlenv.core.threads import Task
from mlenv.core.waiting import Deadline, Overdue, wait_until
from mlenv.errors import RendezvousError, is_broken_connection
from mlenv.registry.state import usable_group
from mlenv.runtime import hooks
from mlenv.runtime.teardown import Teardown
from mlenv.runtime.torch_private import forget_failed_groups

_TIME_TO_RETURN = 0.3
_suspended: dict[
    int, GroupCall
] = {}  # by process, since a forked child must not touch its parent's


class GroupCall:
    """`disconnect` should make the call fail if it is waiting for the store."""

    def __init__(
        self,
        make_group: Callable[[], None],
        disconnect: Callable[[], None],
        settings: object = None,
    ) -> None:
        self.settings = settings
        self._disconnect = disconnect
        self._is_made = self._is_suspended = False
        self._is_abandoned = False
        self._finished_group: dist.ProcessGroup | None = None
        self._lock = threading.Lock()
        forget_failed_groups()
        self.task = Task(lambda: self._run(make_group))

    def _run(self, make_group: Callable[[], None]) -> None:
        sys.setprofile(self._end_if_abandoned)
        try:
            make_group()
        finally:
            sys.setprofile(None)
        with self._lock:
            self._is_made = True
            self._hide_group()

    def _end_if_abandoned(self, *event: object) -> None:
        """End the thread at its next call, which is before torch puts the group in place.

        It may be in torch's C++, waiting for a peer that answers long after we have given up. A
        profile function is this thread's alone. An exception that another thread sets for it would
        stay pending, and can then make Python 3.11 spin for ever under a profiler.
        """
        if self._is_abandoned:
            raise SystemExit

    def _hide_group(self) -> None:
        if self._is_suspended and self._is_made:
            self._finished_group, dist.group.WORLD = dist.group.WORLD, None

    def wait(self, deadline: Deadline, describe: Callable[[], str]) -> None:
        """Return once the default group stands. Raise torch's error, or `Overdue`."""
        with self._lock:
            self._is_suspended = False
            self._show_group()
        wait_until(self.task.done.wait, deadline, describe)
        self.task.result()

    def _show_group(self) -> None:
        if self._finished_group is not None and dist.group.WORLD is None:
            dist.group.WORLD, self._finished_group = self._finished_group, None

    def suspend(self) -> None:
        """Leave it to the next `init()`. Should it finish before, nobody else sees its group."""
        with self._lock:
            self._is_suspended = True
            self._hide_group()
        _suspended[os.getpid()] = self

    def abandon(self) -> None:
        """Make sure that the call leaves no group, now or later."""
        others = usable_group() if self._is_suspended else None
        self._disconnect()
        self.task.thread.join(_TIME_TO_RETURN)
        self._is_abandoned = True
        self._show_group()
        if usable_group() is not others:
            with contextlib.closing(Teardown(has_peers=True)) as teardown:
                teardown.run(failed=True, is_at_exit=False)
        self.task.errors.clear()  # its traceback holds the store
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
        raise RendezvousError(
            message, check=check, is_consequence=is_broken_connection(error)
        ) from error


def take_suspended(settings: object = None) -> GroupCall | None:
    """Return the call that an earlier `init()` left, if it can go on with `settings`."""
    if (call := _suspended.pop(os.getpid(), None)) is None:
        return None
    if settings is not None and call.settings == settings and not call.task.errors:
        return call
    call.abandon()
    return None


# A thread that comes back from torch while the interpreter exits aborts the process.
atexit.register(take_suspended)
hooks.before_private_group.add(take_suspended)
