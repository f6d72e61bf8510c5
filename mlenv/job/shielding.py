"""Keeps a rank's helper processes alive through the signals that ask the rank to stop.

The problem: Slurm signals every process of a step. A DataLoader worker that dies of it takes its
rank along, before that has saved. A forked worker inherits the rank's handlers. One that is started
by `spawn` or `forkserver` does not, and needs seconds before any code of the program's runs in it.

What does not work: a `worker_init_fn`. It comes too late, and does not cover the fork server or
the resource tracker.

The solution: a new program does inherit the set of blocked signals. So those are blocked while
`multiprocessing` starts one, and the first thing that the child unpickles puts them right. The
compilers that `torch.compile` runs are started in the same way, and keep them blocked.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from mlenv.job.frames import module_of

_LOADER = "torch.utils.data.dataloader"
_COMPILER = "torch._inductor"

_shielded: set[int] = set()  # never shrinks, since a fork server keeps what it started with
_is_fresh_daemon = False


def shield_from(number: int) -> None:
    """Have the helper processes that start from now on survive this signal."""
    if not hasattr(signal, "pthread_sigmask"):
        return
    if not _shielded:
        _wrap_starters()
    _shielded.add(number)


def is_needed_by_parent(number: int) -> bool:
    """Tell whether this process must leave a signal alone, for its parent to end it by that.

    A fresh child runs the top of the script again, and so perhaps its `stop_on(SIGTERM)`. If it is
    a daemon, the parent's exit sends it SIGTERM and then waits for it without a deadline.
    """
    is_importing_script = multiprocessing.parent_process() is None
    return number == signal.SIGTERM and _is_fresh_daemon and is_importing_script


def _wrap_starters() -> None:
    """Wrap the three functions through which a fresh helper process is started."""
    import multiprocessing.spawn
    import multiprocessing.util
    import subprocess

    util: Any = multiprocessing.util
    util.spawnv_passfds = _blocking(util.spawnv_passfds, lambda: True)
    popen: Any = subprocess.Popen
    popen.__init__ = _blocking(popen.__init__, lambda: _is_called_from(_COMPILER))

    describe_parent = multiprocessing.spawn.get_preparation_data

    def with_set_up(name: str) -> dict[str, Any]:
        """Put two calls before the rest. The first lets the child find mlenv for the second."""
        data = describe_parent(name)
        is_loaders = _is_called_from(_LOADER)
        return {
            "mlenv_path": _Call(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]}),
            "mlenv": _Call(_set_up_child, _shielded, os.getpid(), is_loaders, _starts_daemon()),
            **data,
        }

    multiprocessing.spawn.get_preparation_data = with_set_up


def _blocking(start: Callable[..., Any], applies: Callable[[], bool]) -> Callable[..., Any]:
    """Return `start`, which now blocks the shielded signals during each call that `applies`."""

    @functools.wraps(start)
    def start_blocked(*arguments: object, **options: object) -> object:
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _shielded if applies() else ())
        try:
            return start(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    return start_blocked


class _Call:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._function, self._arguments


def _callers() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _is_called_from(package: str) -> bool:
    return any(module_of(frame).startswith(package) for frame in _callers())


def _starts_daemon() -> bool:
    """Tell whether the `Process.start()` that this call is within is a daemon's."""
    starts = [frame for frame in _callers() if frame.f_code is BaseProcess.start.__code__]
    return bool(starts) and bool(starts[0].f_locals["self"].daemon)


def _set_up_child(
    numbers: Collection[int], rank_pid: int, is_loaders: bool, is_daemon: bool
) -> None:
    """Make a fresh child take the signals as a forked one does."""
    global _is_fresh_daemon
    _is_fresh_daemon = is_daemon
    for number in numbers:
        if number == signal.SIGTERM and is_loaders and _obey_only(rank_pid):
            continue
        if number != signal.SIGTERM:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def set_up_forked_child() -> None:
    """Call this in a child whose SIGTERM is no longer a request, so that its parent can end it."""
    if _is_called_from(_LOADER):
        _obey_only(os.getppid())


def _obey_only(rank_pid: int) -> bool:
    """End on a SIGTERM only if the rank has sent it. Tell whether this system can do so.

    Torch gives a DataLoader's worker a handler that dies of anyone else's.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return False

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
    return True
