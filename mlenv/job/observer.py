"""Watches a script that never imports mlenv, from when it has a default group.

The problem: most of what `mlenv run` starts is other people's code, and torch tells nobody when
that makes a group.

What does not work: routing `init_process_group` to `init()` changes what the script gets, and any
patch shows in its tracebacks and to `torch.compile`.

The solution: a thread looks at `torch.distributed.group.WORLD` a few times a second, once the
script has imported that. It steps aside for a fork, since Python warns of forking with threads.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
from collections.abc import Callable

from mlenv.core import fields, process
from mlenv.core.threads import HiddenThread, new_lock
from mlenv.core.values import Environment
from mlenv.core.waiting import poll
from mlenv.errors import ConfigError
from mlenv.job import running
from mlenv.job.channels import TICK
from mlenv.job.watched import Watched
from mlenv.registry.current import resolution_of
from mlenv.registry.torch_bridge import default_group
from mlenv.runtime import flight_recorder
from mlenv.runtime.options import limits_from

_TIME_TO_END = 1.0


def watch_this_process(on_tick: Callable[[], object] | None = None) -> None:
    """Watch each default group that this process makes from now on, unless `MLENV_WATCH` is off.

    Args:
        on_tick: Is called in the observer's thread, four times a second.

    Raises:
        ConfigError: One of the watch's variables is malformed.
    """
    environ = process.environment()
    switch = environ.read(fields.WATCH)
    if switch is not None and not switch.get():
        return
    local_rank = environ.read(fields.LOCAL_RANK)
    watched = Watched(
        thread=threading.main_thread(),
        job_id=job_id_in(environ),
        local_rank=local_rank.get() if local_rank else 0,
    )
    limits = limits_from(environ.read)
    running.set_process_limits(limits)
    if min(limits.stall_limit, limits.progress_limit) < math.inf:
        _turn_recorder_on()
    observer = _Observer(watched, on_tick)
    observer.start()
    atexit.register(observer.leave)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=observer.before_fork, after_in_parent=observer.after_fork)


def _turn_recorder_on() -> None:
    """Only the recorder confirms a stall on a GPU, or shows the progress of some groups."""
    from importlib import metadata  # torch itself is for the script to import

    with contextlib.suppress(metadata.PackageNotFoundError):
        os.environ.update(flight_recorder.variables_to_set(metadata.version("torch")))


def job_id_in(environ: Environment) -> str:
    """Return what `get_job_id()` would. That reads `.env`, which is for the script to time."""
    try:
        return resolution_of(environ).get(fields.JOB_ID) or ""
    except ConfigError:
        return ""


class _Observer:
    """The thread. A forked child inherits this object, and leaves it alone."""

    def __init__(self, watched: Watched, on_tick: Callable[[], object] | None) -> None:
        self._watched = watched
        self._on_tick = on_tick
        self._pid = os.getpid()
        self._thread: HiddenThread | None = None
        self._while_wanted = new_lock()
        self._forking = new_lock()
        self._has_stepped_aside = False

    def start(self) -> None:
        self._while_wanted = new_lock()
        self._while_wanted.acquire()
        try:
            self._thread = HiddenThread("observer", self._run, "this script is not watched")
        except RuntimeError:  # the interpreter exits
            self._thread = None

    def _run(self) -> None:
        while_wanted = self._while_wanted
        while not while_wanted.acquire(timeout=TICK):
            running.notice_default_group(self._watched)
            if self._on_tick is not None:
                self._on_tick()

    def _stop(self) -> HiddenThread | None:
        thread = self._thread
        if thread is not None:
            self._thread = None
            self._while_wanted.release()
            thread.join(_TIME_TO_END)
        return thread

    def leave(self) -> None:
        if os.getpid() == self._pid:
            self._stop()
            running.leave_at_exit()

    def before_fork(self) -> None:
        if os.getpid() != self._pid:
            return
        self._forking.acquire()
        # A group has threads of its own, so then there is nothing to gain.
        thread = self._stop() if default_group() is None else None
        self._has_stepped_aside = thread is not None
        if thread is not None:
            # Python goes by the system's count, in which a thread stays for a moment longer.
            poll(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"), _TIME_TO_END)

    def after_fork(self) -> None:
        if os.getpid() != self._pid or not self._forking.locked():
            return
        if self._has_stepped_aside:
            self.start()
        self._forking.release()
