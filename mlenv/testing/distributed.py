"""`run_distributed_test()`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any


def run_distributed_test(
    func: Callable[..., Any],
    world_size: int = 2,
    log_from_all_ranks: bool = False,
    backend: str = "gloo",
    start_method: str | None = None,
    func_args: Sequence[Any] | None = None,
    func_kwargs: Mapping[str, Any] | None = None,
    primary_addr: str = "127.0.0.1",
    primary_port: int | None = None,
    *,
    time_limit: float | timedelta | None = 120,
) -> list[Any]:
    """Run `func` on initialised ranks, and return their results in rank order.

    With gloo on Linux the ranks are forks of this process, and so have its patches. Otherwise, or
    once it has used a GPU, they are those of `spawn()`, and patches stay behind. A rank's `skip` or
    `xfail` becomes the test's, unless another rank fails.

    Args:
        func: Is called on each rank, with copies of `func_args` and `func_kwargs`.
        world_size: The number of ranks.
        log_from_all_ranks: Show each rank's log records, and not only rank 0's.
        backend: The process group's. With NCCL, the test skips unless each rank has a GPU.
        start_method: As for `spawn()`. By default "fork", where that can work.
        primary_addr: The address of this machine at which the ranks meet.
        primary_port: The port for that. By default a free one.
        time_limit: Seconds after which the test fails, with each rank's stack.

    Raises:
        ConfigError: An argument is wrong.
        SpawnError: A rank has failed, or the time is up.

    Example:
        >>> run_distributed_test(lambda: env.all_reduce(1), world_size=3)
        [3, 3, 3]
    """
    # Every pytest loads this module, and few start ranks.
    from mlenv.launch.processes.work import Call
    from mlenv.testing.running import run_on_ranks

    __tracebackhide__ = True
    return run_on_ranks(
        Call(func, func_args or (), func_kwargs or {}, backend),
        world_size=world_size,
        log_from_all_ranks=log_from_all_ranks,
        start_method=start_method,
        host=primary_addr,
        port=primary_port,
        time_limit=time_limit,
    )
