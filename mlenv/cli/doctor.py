"""`mlenv doctor`: a full start-up and an all-reduce, reported by one rank.

A check is "ok" only if it was tried. One that this job gives no occasion for is "none", and one
that is turned off is "off".
"""

from __future__ import annotations

import ipaddress
import math
import os
import socket
import sys
import time
from typing import NamedTuple

from mlenv.core.fields import split_tcp_url
from mlenv.core.waiting import Deadline, Overdue, poll, wait_for
from mlenv.core.wording import format_table, grouped
from mlenv.errors import MlenvError, RendezvousError
from mlenv.job import status_socket
from mlenv.runtime import dist, torch
from mlenv.runtime.device import physical_id
from mlenv.runtime.options import rendezvous_seconds, watch_enabled
from mlenv.runtime.session import Context, open_session
from mlenv.runtime.startup import init
from mlenv.runtime.watching import CANNOT_WATCH
from mlenv.values.collectives import all_gather, barrier

EXIT_STATUS = {
    "settings": 3,
    "name resolution": 4,
    "port": 5,
    "roll call": 6,
    "agreement": 6,
    "gpu": 7,
    "interface": 8,
    "all-reduce": 9,
}
_DEFAULT_TIMEOUT = 60.0
_TIME_TO_SEE_WAIT = 10.0
_FILES_FOR_A_JOB = 64  # to spare, besides one for each rank in a second group
_HEADER = ["host", "rank", "local rank", "device", "interface", "torch"]


class _Check(NamedTuple):
    name: str
    verdict: str
    detail: str


class _RankReport(NamedTuple):
    """What one rank has found once its group stands."""

    host: str
    rank: int
    local_rank: int | None
    device: str
    interface: str
    torch_version: str
    gpu: str  # what tells it from the host's others; empty if nothing does
    open_files: int | None  # None where the system does not tell
    file_limit: int | None  # None if there is none

    def row(self) -> list[str]:
        cells = (self.host, self.rank, self.local_rank, self.device, self.interface)
        return [*map(str, cells), self.torch_version]


def main() -> int:
    """Run the checks as one rank of the job, and return the exit status."""
    try:
        timeout = rendezvous_seconds(_DEFAULT_TIMEOUT)
        context = init(timeout=timeout, rendezvous_timeout=timeout)
    except MlenvError as error:
        _report_failure(error)
        return EXIT_STATUS[error.check]

    try:
        with context:
            waiting = f"rank {context.rank} is waiting for the all-reduce"
            reports = wait_for(lambda: _exchange(context), Deadline(timeout), lambda: waiting)
            checks = [*_checks(context, reports), *_try_watch(context)]
    except (RuntimeError, Overdue) as error:
        fix = (
            "Name the nodes' network in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; "
            "NCCL_DEBUG=INFO shows what NCCL tried."
        )
        reason = str(error) or f"no result in {timeout:g} s"
        _print([], [_Check("all-reduce", "FAILED", f"on rank {context.rank}: {reason}. {fix}")])
        return EXIT_STATUS["all-reduce"]
    if context.is_master:
        _print([report.row() for report in reports], checks)
    return 0


def _report_failure(error: MlenvError) -> None:
    rows = []
    if isinstance(error, RendezvousError):
        if error.is_relayed:
            return  # the rank that took the roll speaks for those it told
        for each in error.present:
            rows.append([each.host, str(each.rank), "-", "-", "-", each.torch_version])
    _print(rows, [_Check(error.check, "FAILED", f"on {socket.gethostname()}: {error}")])


def _print(rows: list[list[str]], checks: list[_Check]) -> None:
    if rows:
        sys.stdout.write(format_table([_HEADER, *rows]) + "\n\n")
    sys.stdout.write(format_table([list(check) for check in checks]) + "\n")
    sys.stdout.flush()


# What each rank tries


def _exchange(context: Context) -> list[_RankReport]:
    """Check a sum on the device, and return every rank's report."""
    total = torch.tensor([context.rank + 1], device=context.device)
    dist.all_reduce(total)
    expected = context.world_size * (context.world_size + 1) // 2
    if total.item() != expected:
        raise RuntimeError(f"the sum is {total.item()}, not {expected}")

    report = _RankReport(
        host=socket.gethostname(),
        rank=context.rank,
        local_rank=context.local_rank,
        device=str(context.device),
        interface=os.environ.get(f"{context.backend.upper()}_SOCKET_IFNAME") or "default",
        torch_version=str(torch.__version__),
        gpu=physical_id(context.device),
        open_files=_count_open_files(),
        file_limit=_file_limit(),
    )
    return all_gather(report)


def _count_open_files() -> int | None:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return None


def _file_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft


def _try_watch(context: Context) -> list[_Check]:
    """Have the others wait for rank 0, which asks the watch until it has seen one of them do so."""
    if context.world_size == 1:
        return []
    session = open_session()
    job = session.job if session else None
    if job is None:
        return [_Check("stall watch", "off", CANNOT_WATCH)]
    has_seen = context.is_master and watch_enabled() and _watch_sees_a_wait()
    barrier()
    if not watch_enabled():
        return [_Check("stall watch", "off", "MLENV_WATCH is 0")]
    first_report = job.limits.first_report
    if first_report == math.inf:
        return [_Check("stall watch", "off", "MLENV_STALL_WARNING is 0")]
    if not has_seen:
        return [_Check("stall watch", "unsure", "it could not be seen to notice a wait")]
    return [_Check("stall watch", "ok", f"has seen a wait; reports after {first_report:g} s")]


def _watch_sees_a_wait() -> bool:
    own = [
        address
        for address in status_socket.local_ranks()
        if address.pid == os.getpid() and not address.world.startswith(status_socket.BY_LAUNCHER)
    ]

    def has_seen() -> bool:
        time.sleep(0.2)  # each question goes to every rank
        (world,) = status_socket.ask(own).values()
        return any(status.waited for status in world.statuses.values())

    return bool(own) and poll(has_seen, _TIME_TO_SEE_WAIT)


# What that shows


def _checks(context: Context, reports: list[_RankReport]) -> list[_Check]:
    settings = f"launcher {context.launcher}, world size {context.world_size}"
    checks = [_Check("settings", "ok", settings)]
    if context.world_size > 1:
        checks += _checks_of_meeting(context, reports)
    checks.append(_gpus(context, reports))
    checks.append(_Check("all-reduce", "ok", context.backend))
    if len({report.torch_version for report in reports}) > 1:
        checks.append(
            _Check("torch", "warning", "versions differ. Install the same on every host.")
        )
    return checks


def _checks_of_meeting(context: Context, reports: list[_RankReport]) -> list[_Check]:
    session = open_session()
    has_roll_call = session is not None and session.has_roll_call
    hosts = len({report.host for report in reports})
    size = f"{context.world_size} ranks on {hosts} host(s)"
    checks = [
        *_name_and_port(context),
        _Check("roll call", "ok" if has_roll_call else "off", size),
        _open_files(reports),
    ]
    if hosts == 1:
        checks.append(_Check("interface", "none", "one host, so no network was tried"))
    else:
        checks.append(_Check("interface", "ok", f"ranks on {hosts} hosts have exchanged data"))
    if has_roll_call:
        checks.append(_Check("agreement", "ok", "torch's settings are the same on every rank"))
    return checks


def _name_and_port(context: Context) -> list[_Check]:
    """Judge the endpoint, at which every rank has just reached the store."""
    method = str(context.init_method)
    if method.startswith("tcp://"):
        host, port = split_tcp_url(method)
    elif method.startswith("env://") and context.master_addr and context.master_port:
        host = context.master_addr
        port = context.master_port
    else:
        detail = f"the ranks meet at {method}"
        return [_Check("name resolution", "none", detail), _Check("port", "none", detail)]
    if _is_address(host):
        name = _Check("name resolution", "none", f"{host} is an address")
    else:
        name = _Check("name resolution", "ok", host)
    return [name, _Check("port", "ok", str(port))]


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _open_files(reports: list[_RankReport]) -> _Check:
    """Judge the rank that is nearest to its limit. A job needs more: for groups and workers."""
    counted = [
        (each.file_limit - each.open_files, each)
        for each in reports
        if each.file_limit is not None and each.open_files is not None
    ]
    if not counted:
        return _Check("open files", "none", "this system shows no limit")
    spare, fullest = min(counted)
    detail = f"rank {fullest.rank} has the least room: {fullest.open_files} of {fullest.file_limit}"
    if spare < len(reports) + _FILES_FOR_A_JOB:
        return _Check("open files", "warning", f"{detail}. Have `ulimit -Hn` raised.")
    return _Check("open files", "ok", detail)


def _gpus(context: Context, reports: list[_RankReport]) -> _Check:
    if context.device.type == "cpu":
        return _Check("gpu", "none", "on the CPU")
    by_host = grouped((report.host, report.gpu) for report in reports)
    shared_hosts = {host: gpus for host, gpus in by_host.items() if len(gpus) > 1}
    for host, gpus in shared_hosts.items():
        if not all(gpus):
            return _Check("gpu", "unsure", f"those on {host} cannot be told apart")
        if len(set(gpus)) < len(gpus):
            return _Check("gpu", "warning", f"ranks on {host} share one")
    return _Check("gpu", "ok", "one each")
