"""Destroying the process groups, also when the other ranks may never answer again."""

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

from mlenv.core.threads import say, start_thread
from mlenv.core.waiting import Deadline
from mlenv.runtime import torch_private

TIME_TO_LEAVE = 30.0  # counted from when the other ranks were last known to work
_TIME_BETWEEN_QUESTIONS = 0.5
_TIME_TO_FREE_TENSORS = 0.1
_TIME_TO_CLOSE = 0.3
_TIME_TO_ABORT = 5.0

# Seen on 2.4 and 2.7. The destructor also waits for gloo's threads, which need the GIL to free the
# last collective's tensors.
_DESTRUCTOR_KEEPS_GIL = torch.__version__ < "2.10"
# There, destroying an NCCL group aborts the kernels that still run.
_DESTROYING_ABORTS = torch.__version__ < "2.6"

_abandoned: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
# Destroyed groups that a model still holds. By process, since a forked child must not free them.
_kept: dict[int, Sequence[dist.ProcessGroup | None]] = {}
_undestroyed: dict[int, Sequence[dist.ProcessGroup]] = {}  # that may have a collective pending


class Teardown:
    """Destroys the groups of one session. Its threads start early: Python 3.12 starts none at exit.

    While `may_others_work()`, a destruction that waits is left alone, for up to `timeout` seconds.
    """

    def __init__(
        self,
        *,
        has_peers: bool,
        nccl_device: torch.device | None = None,
        timeout: float = 0.0,
        may_others_work: Callable[[], bool] = bool,
    ) -> None:
        self._nccl_device = nccl_device
        self._timeout = timeout
        self._may_others_work = may_others_work
        self._began = time.time()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._spare = 2 * has_peers  # one to abort while the other is stuck
        with contextlib.suppress(RuntimeError):  # it is made at exit
            for _ in range(self._spare):
                start_thread("teardown", self._serve, "the process group may be left standing")

    def _serve(self) -> None:
        if task := self._tasks.get():
            task()

    def close(self) -> None:
        for _ in range(self._spare):
            self._tasks.put(None)

    def run(self, *, failed: bool, is_at_exit: bool) -> None:
        if _DESTRUCTOR_KEEPS_GIL:
            time.sleep(_TIME_TO_FREE_TENSORS)
            if self._spare and (failed or is_at_exit):  # no deadline could end its wait
                _undestroyed[os.getpid()] = torch_private.all_groups()
                _abandoned.update(_undestroyed[os.getpid()])
        if failed and self._spare:
            self._abort()
        elif failed:
            _destroy()
        elif not self._spare:
            self._finish_and_destroy()
        elif is_at_exit:
            self._leave_or_abort()
        else:
            self._leave_or_say_why_not()
        if is_at_exit:
            _skip_destructors()

    def _leave_or_abort(self) -> None:
        """Give up in the end: an exit handler cannot tell `sys.exit(1)` from success."""
        if not self._ends_in_time(self._in_thread(self._leave)):
            say(f"mlenv: exiting, although a collective has not ended in {TIME_TO_LEAVE:g} s.")
            self._abort()

    def _leave_or_say_why_not(self) -> None:
        """Never give up: the program goes on, and an abort would break what it still holds."""
        rank, destroyed = dist.get_rank(), threading.Event()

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
        timeout, patience = Deadline(self._timeout), Deadline(TIME_TO_LEAVE)
        while not done.wait(_TIME_BETWEEN_QUESTIONS):
            if timeout.left() > 0 and self._may_others_work():
                patience = Deadline(TIME_TO_LEAVE)
            if patience.left() <= 0:
                return False
        return True

    def _finish_and_destroy(self) -> None:
        if _DESTROYING_ABORTS and self._nccl_device is not None:
            torch.cuda.synchronize(self._nccl_device)
        _destroy()

    def _in_thread(self, task: Callable[[], None]) -> threading.Event:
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
        # The destructor of a group that a model holds would wait for these with no deadline.
        while any(_kept[os.getpid()]) and any(
            each.backend == "gloo" and not each.is_finished
            for each in torch_private.recorded_collectives(self._began)
        ):
            time.sleep(0.2)

    def _abort(self) -> None:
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
    """Before another `init()`, so that the other ranks see the old connections close."""
    _undestroyed.pop(os.getpid(), None)


def _destroy() -> None:
    groups = [weakref.ref(group) for group in torch_private.all_groups()]
    dist.destroy_process_group()
    # A DDP model that goes next would run gloo's destructor with the GIL on any torch. Python's own
    # reference releases the GIL, so it must be the last.
    _kept[os.getpid()] = [group() for group in groups]


@atexit.register
def _skip_destructors() -> None:
    """At exit a model may still hold an abandoned group, whose destructor would never return."""
    for group in _abandoned:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    _kept.pop(os.getpid(), None)
