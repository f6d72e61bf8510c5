"""`mlenv doctor`: a full start-up and an all-reduce, reported by one rank."""

from __future__ import annotations

import math
import os
import socket
import sys
import time

from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.core.wording import format_table
from mlenv.errors import MlenvError, RendezvousError
from mlenv.job import status_socket
from mlenv.runtime import dist, torch
from mlenv.runtime.options import rendezvous_seconds
from mlenv.runtime.session import Context, open_session
from mlenv.runtime.startup import NEEDS_LINKS, init
from mlenv.values.collectives import all_gather, barrier

EXIT_STATUS = {
    "settings": 3,
    "name resolution": 4,
    "port": 5,
    "roll call": 6,
    "gpu": 7,
    "interface": 8,
    "all-reduce": 9,
}
_DEFAULT_TIMEOUT = 60.0
_TIME_TO_SEE_WAIT = 10.0
_HEADER = ["host", "rank", "local rank", "device", "interface", "torch"]


def main() -> int:
    try:
        timeout = rendezvous_seconds(_DEFAULT_TIMEOUT)
        context = init(timeout=timeout, rendezvous_timeout=timeout)
    except MlenvError as error:
        _report_failure(error)
        return EXIT_STATUS[error.check]

    try:
        with context:
            waiting = f"rank {context.rank} is waiting for the all-reduce"
            rows = wait_for(lambda: _all_reduce(context), Deadline(timeout), lambda: waiting)
            checks = [*_passed(context, rows), *_try_watch(context)]
    except (RuntimeError, Overdue) as error:
        fix = (
            "Name the nodes' network in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; "
            "NCCL_DEBUG=INFO shows what NCCL tried."
        )
        reason = str(error) or f"no result in {timeout:g} s"
        _print([], [["all-reduce", "FAILED", f"on rank {context.rank}: {reason}. {fix}"]])
        return EXIT_STATUS["all-reduce"]
    if context.is_master:
        _print(rows, checks)
    return 0


def _try_watch(context: Context) -> list[list[str]]:
    """Have the others wait for rank 0, which asks the watch until it has seen one of them do so."""
    if context.world_size == 1:
        return []
    session = open_session()
    monitor = session.linked_monitor if session else None
    if monitor is None:
        return [["stall watch", "off", NEEDS_LINKS]]
    has_seen, end = False, time.monotonic() + _TIME_TO_SEE_WAIT
    own = [address for address in status_socket.local_ranks() if address.pid == os.getpid()]
    while context.is_master and own and not has_seen and time.monotonic() < end:
        time.sleep(0.2)
        (world,) = status_socket.ask(own).values()
        has_seen = any(status.waited for status in world.statuses.values())
    barrier()
    if (first_report := min(monitor.watch.times)) == math.inf:
        return [["stall watch", "off", "MLENV_STALL_WARNING is 0"]]
    if not has_seen:
        return [["stall watch", "unsure", "it could not be seen to notice a wait"]]
    return [["stall watch", "ok", f"has seen a wait; reports after {first_report:g} s"]]


def _report_failure(error: MlenvError) -> None:
    rows = []
    if isinstance(error, RendezvousError):
        if error.is_relayed:
            return  # the rank that took the roll speaks for those it told
        rows = [[e.host, str(e.rank), "-", "-", "-", e.torch_version] for e in error.present]
    _print(rows, [[error.check, "FAILED", f"on {socket.gethostname()}: {error}"]])


def _all_reduce(context: Context) -> list[list[str]]:
    """Check a sum on the device, and return every rank's row of the table."""
    total = torch.tensor([context.rank + 1], device=context.device)
    dist.all_reduce(total)
    expected = context.world_size * (context.world_size + 1) // 2
    if total.item() != expected:
        raise RuntimeError(f"the sum is {total.item()}, not {expected}")

    interface = os.environ.get(f"{context.backend.upper()}_SOCKET_IFNAME") or "default"
    row = [socket.gethostname(), context.rank, context.local_rank, context.device]
    return all_gather([*map(str, row), interface, str(torch.__version__)])


def _passed(context: Context, rows: list[list[str]]) -> list[list[str]]:
    hosts = len({row[0] for row in rows})
    checks = [["settings", "ok", f"launcher {context.launcher}, world size {context.world_size}"]]
    if context.world_size > 1:
        by_variables = str(context.init_method).startswith("env://")
        session = open_session()
        has_roll_call = session is not None and session.monitor is not None
        checks += [
            ["name resolution", "ok", f"{context.master_addr}" if by_variables else ""],
            ["port", "ok", f"{context.master_port if by_variables else context.init_method}"],
            [
                "roll call",
                "ok" if has_roll_call else "off",
                f"{context.world_size} ranks on {hosts} host(s)",
            ],
            ["open files", "ok", "the limit has room for the connections"],
            ["interface", "ok", "the ranks reach each other"],
        ]
        if has_roll_call:
            checks.append(["agreement", "ok", "torch's settings are the same on every rank"])
    on_cpu = context.device.type == "cpu"
    checks.append(["gpu", "none" if on_cpu else "ok", "on the CPU" if on_cpu else "one each"])
    checks.append(["all-reduce", "ok", context.backend])
    if len({row[-1] for row in rows}) > 1:
        checks.append(["torch", "warning", "versions differ. Install the same on every host."])
    return checks


def _print(rows: list[list[str]], checks: list[list[str]]) -> None:
    tables = [format_table([_HEADER, *rows])] if rows else []
    sys.stdout.write("\n\n".join([*tables, format_table(checks)]) + "\n")
    sys.stdout.flush()
