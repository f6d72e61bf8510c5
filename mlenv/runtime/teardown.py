"""Destroying the process groups, also when the other ranks may never answer again.

The problem: a group's destruction waits for each collective that is pending, with no timeout. So a
rank that has failed would never exit, and its launcher would never learn of the failure.

What does not work: to abort always, since a rank that ends early in good order may owe the others
its part of a collective. Nor to leave the group to Python's exit, where its destructor waits just
as long.

The solution: destroy it in a thread, and let the way in which the rank ends decide how long to wait
for that. A group that is given up is *abandoned*: it is leaked, so that its destructor never runs.

| the rank                 | its groups                                              |
|--------------------------|---------------------------------------------------------|
| is alone                 | are destroyed; nothing can be pending                   |
| has failed               | are aborted at once                                     |
| exits                    | are destroyed, or aborted once no other rank works      |
| calls `shutdown()`       | are destroyed, however long it takes; a message says so |
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from mlenv.core.log import debug
from mlenv.core.native_threads import wait_for_native_threads
from mlenv.core.printing import say
from mlenv.core.threads import start_thread
from mlenv.core.waiting import Deadline
from mlenv.runtime import torch_private

TIME_TO_LEAVE = 30.0  # counted from when the other ranks were last known to work
_TIME_BETWEEN_QUESTIONS = 0.5
_TIME_FOR_LAST_LOOK = 1.0
_TIME_TO_FREE_TENSORS = 0.1
_TIME_TO_CLOSE = 0.3
_TIME_TO_ABORT = 5.0
_THREADS = 2  # one to abort while the other is stuck

# Seen on 2.4 and 2.7. The destructor also waits for gloo's threads, which need the GIL to free the
# last collective's tensors.
_DESTRUCTOR_KEEPS_GIL = torch.__version__ < "2.10"
# There, destroying an NCCL group aborts the kernels that still run.
_DESTROYING_ABORTS = torch.__version__ < "2.6"

_abandoned: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
# Destroyed groups that a model still holds. By process, since a forked child must not free them.
_kept: dict[int, Sequence[dist.ProcessGroup | None]] = {}
# Groups whose destructor could block with the GIL, held so that it does not run. By process too.
_undestroyed: dict[int, Sequence[dist.ProcessGroup]] = {}


class Teardown:
    """Destroys the groups of one session. Its threads start early: Python 3.12 starts none at exit.

    Args:
        has_peers: There are other ranks, for which a destruction may wait.
        nccl_device: This rank's GPU, if NCCL serves it.
        timeout: For how long at most `may_others_work` can prolong the wait.
        may_others_work: Tells whether other ranks may still come to a pending collective.
    """

    def __init__(
        self,
        *,
        has_peers: bool,
        nccl_device: torch.device | None = None,
        timeout: float = 0.0,
        may_others_work: Callable[[], bool] = lambda: False,
    ) -> None:
        self._has_peers = has_peers
        self._nccl_device = nccl_device
        self._timeout = timeout
        self._may_others_work = may_others_work
        self._began = time.time()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        if has_peers:
            with contextlib.suppress(RuntimeError):  # this object is itself made at exit
                for _ in range(_THREADS):
                    start_thread("teardown", self._serve, "the process group may be left standing")

    def _serve(self) -> None:
        """Run one task, or none if `close()` comes first."""
        if task := self._tasks.get():
            task()

    def close(self) -> None:
        """End the threads that have had nothing to do."""
        for _ in range(_THREADS):
            self._tasks.put(None)

    def run(self, *, failed: bool, is_at_exit: bool) -> None:
        """Destroy every group, in the way that the table above gives."""
        if _DESTRUCTOR_KEEPS_GIL:
            time.sleep(_TIME_TO_FREE_TENSORS)
            if self._has_peers and (failed or is_at_exit):  # no deadline could end its wait
                _undestroyed[os.getpid()] = torch_private.all_groups()
                _abandoned.update(_undestroyed[os.getpid()])
        if failed and self._has_peers:
            self._abort()
        elif failed:
            _destroy()
        elif not self._has_peers:
            self._finish_and_destroy()
        elif is_at_exit:
            self._leave_or_abort()
        else:
            self._leave_or_say_why_not()
        if is_at_exit:
            _skip_destructors()

    def _leave_or_abort(self) -> None:
        """Destroy the groups, and abort them if that takes too long.

        An exit handler cannot tell `sys.exit(1)` from success, so this rank may have failed.
        """
        if not self._ends_in_time(self._in_thread(self._leave)):
            say(f"mlenv: exiting, although a collective has not ended in {TIME_TO_LEAVE:g} s.")
            self._abort()

    def _leave_or_say_why_not(self) -> None:
        """Destroy the groups, and print a line if that takes too long.

        It never aborts: the program goes on, and that would break what it still holds.
        """
        rank = dist.get_rank()
        destroyed = threading.Event()

        def watch() -> None:
            if not self._ends_in_time(destroyed):
                say(
                    f"mlenv: rank {rank} has waited {TIME_TO_LEAVE:g} s for its process group to "
                    "be destroyed. A collective is pending, or a CUDA graph that has captured one "
                    "is alive. Delete such graphs before shutdown(), or the end of `with init()`."
                )

        watched = self._in_thread(watch)
        try:
            self._finish_and_destroy()
        finally:
            destroyed.set()
            watched.wait(_TIME_TO_CLOSE)  # since it reads the links, which are closed next

    def _ends_in_time(self, done: threading.Event) -> bool:
        """Wait for `done`, until the other ranks have not worked for `TIME_TO_LEAVE`."""
        timeout = Deadline(self._timeout)
        patience = Deadline(TIME_TO_LEAVE)
        while not done.wait(_TIME_BETWEEN_QUESTIONS):
            if timeout.left() > 0 and self._may_others_work():
                patience = Deadline(TIME_TO_LEAVE)
            if patience.left() <= 0:
                # A destructor that held the GIL may have used up the time, and be over by now.
                return done.wait(_TIME_FOR_LAST_LOOK)
        return True

    def _finish_and_destroy(self) -> None:
        if _DESTROYING_ABORTS and self._nccl_device is not None:
            torch.cuda.synchronize(self._nccl_device)
        _destroy()

    def _in_thread(self, task: Callable[[], None]) -> threading.Event:
        """Hand `task` to a waiting thread. Return an event that is set when it has ended."""
        done = threading.Event()

        def run() -> None:
            try:
                task()
            finally:
                done.set()

        self._tasks.put(run)
        return done

    def _leave(self) -> None:
        self._finish_and_destroy()
        # Later, the destructor of a group that a model holds would wait with no deadline, whereas
        # this thread's caller has one.
        while any(_kept[os.getpid()]) and not self._is_gloo_idle():
            time.sleep(0.2)  # longer than `poll()` would, since each look holds the GIL

    def _is_gloo_idle(self) -> bool:
        collectives = torch_private.recorded_collectives(self._began)
        return all(each.is_finished for each in collectives if each.backend == "gloo")

    def _abort(self) -> None:
        debug("aborting the process groups")
        forgotten = threading.Event()
        _abandoned.update(filter(None, _kept.get(os.getpid(), ())))

        def abort() -> None:
            groups = torch_private.all_groups()
            _abandoned.update(groups)
            try:
                if groups:
                    torch_private.abort_groups()
            finally:
                forgotten.set()
            # Gloo's destructor runs here, and waits for every collective that is still pending.

        done = self._in_thread(abort)
        forgotten.wait(_TIME_TO_ABORT)
        done.wait(_TIME_TO_CLOSE)


def free_earlier_groups() -> None:
    """Let go of abandoned groups before another `init()`, so that their connections close."""
    _undestroyed.pop(os.getpid(), None)


def _destroy() -> None:
    groups = [weakref.ref(group) for group in torch_private.all_groups()]
    dist.destroy_process_group()
    # A DDP model that goes next would run gloo's destructor with the GIL on any torch. Python's own
    # reference releases the GIL, so it must be the last.
    _kept[os.getpid()] = [group() for group in groups]


@atexit.register
def _skip_destructors() -> None:
    """Leak the abandoned groups. A model may still hold one, whose destructor would never end."""
    for group in _abandoned:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    if any(_kept.get(os.getpid(), ())):
        wait_for_native_threads()  # which only the destructor would have joined
    _kept.pop(os.getpid(), None)
