"""When the ranks of `run_distributed_test()` can be forks of the test's process."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator

from mlenv.core.process import read_proc
from mlenv.launch.processes.preloading import has_started_gpu

_AUTOGRAD_THREAD = "pt_autograd"  # how the name of a device's thread begins


def can_fork(backend: str) -> bool:
    """Tell whether forks of this process can do all that fresh ranks of this backend could."""
    if str(backend).lower() != "gloo" or sys.platform != "linux":
        return False
    return not has_started_gpu() and not _has_autograd_threads()


def _has_autograd_threads() -> bool:
    """Where there is a GPU, any backward pass starts them. Torch then refuses one in a fork."""
    names = (read_proc(f"self/task/{task}/comm") for task in os.listdir("/proc/self/task"))
    return any(name.startswith(_AUTOGRAD_THREAD) for name in names)


@contextlib.contextmanager
def without_fork_warning() -> Iterator[None]:
    """From 3.12, Python warns of a fork beside threads, which importing torch starts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
        yield


def save_generators() -> list[Callable[[], object]]:
    """Return what gives a fork this process's random state, since `spawn()` seeds ranks apart."""
    restorers: list[Callable[[], object]] = [functools.partial(random.setstate, random.getstate())]
    if torch := sys.modules.get("torch"):
        restorers.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
    if numpy := sys.modules.get("numpy.random"):
        restorers.append(functools.partial(numpy.set_state, numpy.get_state()))
    return restorers
