"""Gives the default group its monitor. This is the seam between a rank and the running job.

The watch belongs to the process, and there is at most one for each group:

- After a roll call, `init()` has linked the ranks already, and `watch_linked()` takes those links.
- For any other group, `watch_default_group()` returns at once, and links the rank in a thread.
  The other ranks may come later, or have no mlenv. Such a watch ends when its group does.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator

from mlenv.core.log import debug
from mlenv.core.process import after_fork
from mlenv.core.threads import HiddenThread, new_lock
from mlenv.errors import is_broken_connection
from mlenv.job import long_waits
from mlenv.job.directory import name_of_store
from mlenv.job.links import Links, Member
from mlenv.job.messages import Awaited
from mlenv.job.monitor import Monitor
from mlenv.job.status import Status
from mlenv.job.status_socket import name_for
from mlenv.job.watched import Watched
from mlenv.registry.state import usable_group
from mlenv.runtime import dist, torch_private
from mlenv.runtime.options import NO_LIMITS, Limits

_SHARE_OF_FILES = 1 / 8  # of the program's limit, which a coordinator's links may take unasked


class RunningJob:
    """One rank's part in the job of the present default group."""

    def __init__(self, links: Links, watched: Watched, limits: Limits, *, has_linked: bool) -> None:
        self._group = weakref.ref(dist.group.WORLD)  # a strong one would keep its sockets open
        self._links = links
        self._owns_links = not has_linked
        self._is_ready = False  # the monitor's thread starts before this object is whole
        # The limits that hold again after a session. None if the session's end is also this job's.
        self.limits_outside_session: Limits | None = None
        self.monitor = Monitor(links, watched, limits, None if has_linked else self._end_with_group)
        if not has_linked and links.member.size > 1:
            with contextlib.suppress(RuntimeError):  # the interpreter exits
                HiddenThread("linker", self._link, "this rank is watched alone")
        self._is_ready = True

    @property
    def limits(self) -> Limits:
        return self.monitor.watch.limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self.monitor.watch.limits = limits

    def is_of_default_group(self) -> bool:
        group = usable_group()
        return group is not None and group is self._group()

    def _store(self) -> dist.Store | None:
        with contextlib.suppress(ValueError):
            if self.is_of_default_group():
                return torch_private.default_store()
        return None

    def _link(self) -> None:
        self._links.connect(self._store, is_store_fresh=False)

    def _end_with_group(self) -> None:
        if self._is_ready and not self.is_of_default_group():
            self.close(None)
            self.close_links()

    def end_session(self, error: BaseException | None) -> None:
        """Leave the job, unless the group was there before `init()`, and so outlives it."""
        if self.limits_outside_session is None:
            try:
                self.monitor.report_failure(error)
            finally:
                self.close(error)
            return
        self.monitor.report_failure(error)
        self.monitor.watch.forget_failure()
        self.limits = self.limits_outside_session

    def close(self, error: BaseException | None) -> None:
        self._links.cancel()
        self.monitor.close(error)
        # A thread that comes back from torch while the interpreter exits aborts the process.
        self._links.wait_for_store_call()

    def close_links(self) -> None:
        """Close those that it has made itself. A roll call keeps its own for the next one."""
        if self._owns_links:
            self._links.close()


class _Process:
    """The job of this process's latest default group."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = new_lock()
        self.job: RunningJob | None = None
        self.reservations: list[Limits] = []
        self.limits = NO_LIMITS  # outside a session
        self.has_exit_handler = False

    def replace_job(self, make: Callable[[], RunningJob]) -> RunningJob:
        if self.job is not None:
            self.job.close(None)
            self.job.close_links()
        self.job = make()
        return self.job


_process = _Process()
after_fork(_process.forget)


@contextlib.contextmanager
def reserved(limits: Limits) -> Iterator[None]:
    """Keep `notice_default_group()` from the group that `init()` makes in the block.

    The `limits` are those of that `init()`, and so hold for its roll call.
    """
    with _process.lock:
        _process.reservations.append(limits)
    try:
        yield
    finally:
        with _process.lock:
            _process.reservations.remove(limits)


def watch_linked(links: Links, watched: Watched, limits: Limits) -> RunningJob:
    """Watch the default group, whose ranks have just made these links."""
    debug("rank %d is watched, and all ranks are linked: %s", links.member.rank, links.is_complete)
    with _process.lock:
        return _process.replace_job(lambda: RunningJob(links, watched, limits, has_linked=True))


def watch_default_group(watched: Watched, limits: Limits, *, is_own: bool) -> RunningJob | None:
    """Watch the default group for a session. Return None if it cannot be watched.

    Args:
        watched: The rank.
        limits: They hold until the session ends.
        is_own: Whether the session has made the group, and so will destroy it.
    """
    with _process.lock:
        job = _live_job()
        if job is not None:
            job.monitor.locator.follow(watched)
        else:
            job = _start(watched)
        if job is None:
            return None
        job.limits_outside_session = None if is_own else _process.limits
        job.limits = limits
        return job


def set_process_limits(limits: Limits) -> None:
    """Set the limits that hold for a group outside a session."""
    _process.limits = limits


def limits() -> Limits:
    """Return those that hold now."""
    job = _live_job()
    return job.limits if job else next(iter(_process.reservations), _process.limits)


def glance() -> tuple[Status, float] | None:
    """Return where this rank is, and the Unix time of its first progress; None without a watch."""
    job = _live_job()
    return (job.monitor.glance(), job.monitor.locator.progress.first_at) if job else None


def _live_job() -> RunningJob | None:
    job = _process.job
    return job if job and job.is_of_default_group() and not job.monitor.is_closed else None


def notice_default_group(watched: Watched) -> None:
    """Watch the default group, if there is one that is neither a session's nor watched already."""
    if usable_group() is None:
        return
    with _process.lock:
        if _process.reservations or _is_taken_care_of(_process.job):
            return
        if job := _start(watched):
            job.limits_outside_session = _process.limits


def _is_taken_care_of(job: RunningJob | None) -> bool:
    if job is None:
        return False
    # A session's monitor serves on if the program replaces the group, and may hold a stop.
    is_sessions = job.limits_outside_session is None and not job.monitor.is_closed
    return is_sessions or job.is_of_default_group()


def _start(watched: Watched) -> RunningJob | None:
    limits = _process.limits
    try:
        if _has_no_real_threads() or dist.get_backend() == "fake":
            return None
        links = Links(_member(watched))
        job = _process.replace_job(lambda: RunningJob(links, watched, limits, has_linked=False))
    except (RuntimeError, ValueError, LookupError, TypeError, OSError) as error:
        # The group has gone again, the interpreter exits, or the process has no descriptor left.
        debug("the default group cannot be watched: %r", error)
        return None
    debug("rank %d of %d is watched", links.member.rank, links.member.size)
    if not _process.has_exit_handler:
        _process.has_exit_handler = True
        atexit.register(leave_at_exit)
    return job


def _has_no_real_threads() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_anything_patched()


def _member(watched: Watched) -> Member:
    rank = dist.get_rank()
    size = dist.get_world_size()
    store = name_of_store(torch_private.default_store())
    world = f"{store} {size} {watched.job_id} {os.environ.get('TORCHELASTIC_RUN_ID')}"
    return Member(
        world=name_for(world),
        rank=rank,
        size=size,
        is_on_one_host=os.environ.get("LOCAL_WORLD_SIZE") == str(size),
        has_room=rank in (0, size - 1) and _make_room_for(size),
    )


def _make_room_for(links: int) -> bool:
    """Tell whether so many links leave the program its open files. Raise the limit if need be."""
    if sys.platform == "win32" or links <= os.sysconf("SC_OPEN_MAX") * _SHARE_OF_FILES:
        return True
    import resource  # only now, since a script may have a module of its own by that name

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return True
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft + links, hard))
    except (ValueError, OSError):
        return False
    return True


def leave_at_exit() -> None:
    """End a watch that no session will end."""
    job = _process.job
    if job is None or job.limits_outside_session is None:
        return
    error = getattr(sys, "last_value", None)
    # A broken connection follows from another rank's end, which the launcher reports by itself.
    if error is not None and not job.monitor.is_closed and not is_broken_connection(error):
        job.monitor.report_failure(error)
    job.close(error)
    job.close_links()


@contextlib.contextmanager
def long_wait(call: str, awaited: Awaited) -> Iterator[bool]:
    """Wait for the `awaited` ranks, for as long as they live. The block must then meet them.

    Yields:
        Whether some ranks have left, and none has failed. No collective can end then.
    """
    job = _live_job()
    if job and job.monitor.is_linked:
        yield job.monitor.waiter.wait(call, awaited, job.limits.first_report)
    else:
        with long_waits.excusing(call):
            yield False
