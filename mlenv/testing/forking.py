"""When a test's ranks can be forks of its process, and what they need for that."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator

from mlenv.core.process import read_proc
from mlenv.registry.torch_bridge import has_started_gpu
from mlenv.testing import thread_pools

_AUTOGRAD_THREAD = "pt_autograd"  # how the name of a device's thread begins
_OMP_PAUSE_SOFT = 1

Step = Callable[[], object]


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
def ready_for(start_method: str | None) -> Iterator[None]:
    """Prepare this process to start ranks by that method."""
    if start_method != "fork" or sys.platform != "linux":
        yield
        return
    _end_openmp_threads()
    with warnings.catch_warnings():  # from Python 3.12, any other thread draws this one
        warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
        yield


def _end_openmp_threads() -> None:
    """A fork that raises its number of threads would wait for these. They come back when needed."""
    process = ctypes.CDLL(None)
    if hasattr(process, "omp_pause_resource_all"):  # torch has loaded OpenMP, of version 5 or later
        process.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def first_steps() -> list[Step]:
    """Return what a fork must do to go on as this process would."""
    pools = thread_pools.pools_with_threads()
    return [*(functools.partial(thread_pools.forget_threads, pool) for pool in pools), *_seeding()]


def _seeding() -> list[Step]:
    """Return what restores the present random state, since `spawn()` seeds its ranks apart."""
    steps: list[Step] = [functools.partial(random.setstate, random.getstate())]
    if torch := sys.modules.get("torch"):
        steps.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
    if numpy := sys.modules.get("numpy.random"):
        steps.append(functools.partial(numpy.set_state, numpy.get_state()))
    return steps
