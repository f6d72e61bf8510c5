"""One call of `init_process_group` that can be given up.

The problem: torch can neither time nor interrupt that call. It waits in C++ for as long as the
collectives' timeout or more, and Ctrl-C does not reach it.

What does not work: only to run it in a thread, and leave that behind. A late peer may let it
finish, and it would then install a default group in a process that has gone on to other things. Nor
can another thread set an exception for it: that stays pending, and can make Python 3.11 spin for
ever under a profiler.

The solution: the thread has a profile function, which is its alone. Once the call is *abandoned*,
that ends the thread at its next Python call, before torch installs the group. A call can also be
*suspended*, for the next `init()` to resume. A group that it finishes meanwhile is kept hidden.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from mlenv.core.log import debug
from mlenv.core.threads import Task
from mlenv.core.waiting import Deadline, Overdue, wait_until
from mlenv.errors import RendezvousError, is_broken_connection
from mlenv.registry.state import usable_group
from mlenv.runtime import hooks
from mlenv.runtime.teardown import Teardown
from mlenv.runtime.torch_private import forget_failed_groups

_TIME_TO_RETURN = 0.3  # for a call that has been disconnected

# By process, since a forked child must not touch its parent's.
_suspended: dict[int, GroupCall] = {}


class GroupCall:
    """Runs `make_group` in a thread, from now on.

    Args:
        make_group: Calls `init_process_group`.
        disconnect: Makes that fail, if it is waiting for the store.
        settings: What a later `init()` must ask for as well, if it is to resume this call.
    """

    def __init__(
        self,
        make_group: Callable[[], None],
        disconnect: Callable[[], None],
        settings: object = None,
    ) -> None:
        self.settings = settings
        self._disconnect = disconnect
        self._is_made = False
        self._is_suspended = False
        self._is_abandoned = False  # which a suspended call can become too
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
        if self._is_abandoned:
            raise SystemExit  # which ends a thread in silence

    def _hide_group(self) -> None:
        """Take the group out of torch's place for it, if it is made and nobody waits for it."""
        if self._is_suspended and self._is_made:
            self._finished_group = dist.group.WORLD
            dist.group.WORLD = None

    def _show_group(self) -> None:
        """Undo that, unless the program has made a default group of its own since."""
        if self._finished_group is not None and dist.group.WORLD is None:
            dist.group.WORLD = self._finished_group
            self._finished_group = None

    def wait(self, deadline: Deadline, describe: Callable[[], str]) -> None:
        """Return once the default group stands. Raise torch's error, or `Overdue`."""
        with self._lock:
            self._is_suspended = False
            self._show_group()
        wait_until(self.task.done.wait, deadline, describe)
        self.task.result()

    def suspend(self) -> None:
        """Leave it to the next `init()`. Should it finish before, nobody else sees its group."""
        debug("suspending init_process_group until the next init()")
        with self._lock:
            self._is_suspended = True
            self._hide_group()
        _suspended[os.getpid()] = self

    def abandon(self) -> None:
        """Make sure that the call leaves no group, now or later."""
        debug("abandoning init_process_group")
        programs_own = usable_group() if self._is_suspended else None
        self._disconnect()
        self.task.thread.join(_TIME_TO_RETURN)
        self._is_abandoned = True
        self._show_group()
        if usable_group() is not programs_own:  # the call has finished after all
            with contextlib.closing(Teardown(has_peers=True)) as teardown:
                teardown.run(failed=True, is_at_exit=False)
        self.task.errors.clear()  # its traceback holds the store
        forget_failed_groups()


@contextlib.contextmanager
def explained(
    rank: int, deadline: Deadline, awaited: str, advice: str, check: str
) -> Iterator[Callable[[], str]]:
    """Turn a failed wait into a `RendezvousError`, and yield what to say while it lasts.

    The error says what was `awaited`, gives the `advice`, and fails that `check` of the doctor's.
    """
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


def take_suspended(settings: object) -> GroupCall | None:
    """Return the call that an earlier `init()` left, if it can go on with `settings`.

    Otherwise, abandon it.
    """
    call = _suspended.pop(os.getpid(), None)
    if call is None:
        return None
    if call.settings == settings and not call.task.errors:
        return call
    call.abandon()
    return None


def abandon_suspended() -> None:
    """Abandon the call that an earlier `init()` left, if there is one."""
    if call := _suspended.pop(os.getpid(), None):
        call.abandon()


# A thread that comes back from torch while the interpreter exits aborts the process.
atexit.register(abandon_suspended)
hooks.before_private_group.add(abandon_suspended)
