"""`mlenv status`. Run as a module, it is the part that srun starts on each node of a job."""

from __future__ import annotations

import json
import math
import os
import socket
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence

from mlenv.core import wire
from mlenv.core.fields import is_digits
from mlenv.core.wording import format_table, name_ranks
from mlenv.errors import MlenvError
from mlenv.job import status_socket
from mlenv.job.messages import Status
from mlenv.job.stall_report import absence, alike, ranks_of
from mlenv.job.status_socket import Address, Answers
from mlenv.registry.slurm_job import NOT_STARTED, SQUEUE_TIME_LIMIT, run_command

_MOST_ROWS = 12
_STANDS_OUT = 0.3  # by this much less of its time spent waiting
_TIME_FOR_SRUN = 9.0


def main(job: str | None, *, as_json: bool) -> int:
    try:
        worlds = _find(job)
    except MlenvError as error:
        print(f"mlenv status: {error}", file=sys.stderr)
        return 1
    jobs = [_completed(world) for world in worlds]
    if as_json:
        print(json.dumps([_as_data(statuses, job) for statuses in jobs]))
    else:
        print("\n\n".join(render(statuses, job) for statuses in jobs))
    return 0


def _of_job(job: str | None) -> list[Address]:
    wanted = None if job is None else status_socket.shortened(job)
    return [address for address in status_socket.local_ranks() if wanted in (None, address.job)]


def _find(job: str | None) -> list[Answers]:
    here, host = _of_job(job), socket.gethostname()
    if own := [address for address in here if address.user == os.geteuid()]:
        return list(status_socket.ask(own).values())
    if here and job:
        raise MlenvError(f"job {job} is another user's. Only its own user can ask.")
    if job and is_digits(job) and (worlds := _ask_through_slurm(job)):
        return worlds
    what = f"job {job} has" if job else "no job of yours has"
    raise MlenvError(
        f"{what} {'no' if job else 'a'} rank on {host}. A job shows from init() to shutdown(), "
        "if it has several ranks and a roll call. From a login node, give its Slurm id."
    )


def _ask_through_slurm(job: str) -> list[Answers]:
    # An allocation's variables, or the user's filters, would change what these commands do.
    prefixes = ("SLURM_", "SQUEUE_", "SRUN_")
    environ = {n: v for n, v in os.environ.items() if not n.startswith(prefixes) or "_CONF" in n}
    command = ["squeue", "-h", "-j", job, "-o", "%A %T %U %D"]
    listing = run_command(command, SQUEUE_TIME_LIMIT, environ)
    if listing.returncode == NOT_STARTED:
        return []
    rows = [line.split() for line in listing.stdout.splitlines()]
    if (row := next((row for row in rows if len(row) == 4 and row[0] == job), None)) is None:
        reason = listing.stderr.strip() or "it is not in the queue"
        raise MlenvError(f"job {job} has no rank here, and Slurm says: {reason}.")
    _, state, user, nodes = row
    if user != str(os.geteuid()):
        raise MlenvError(f"job {job} is another user's. Only its own user can ask.")
    if state != "RUNNING":
        raise MlenvError(f"Slurm job {job} is {state}, not running.")
    step = ["--overlap", f"--jobid={job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--quiet"]
    step += ["--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none", "--job-name=mlenv-status"]
    command = ["srun", *step, "--mpi=none", sys.executable, "-m", __name__, job]
    answer = run_command(command, _TIME_FOR_SRUN, environ)
    worlds: dict[str, Answers] = defaultdict(Answers)
    for words in (line.split(" ", 2) for line in answer.stdout.splitlines()):
        if len(words) == 3 and (status := wire.decode(words[2].encode(), Status)):
            worlds[words[0]].size = int(words[1])
            worlds[words[0]].add(status)
    if not worlds:
        raise MlenvError(
            f"no rank of Slurm job {job} is between an init() with a roll call and its shutdown(). "
            f"{answer.stderr}".strip()
        )
    return list(worlds.values())


def _print_own_ranks(job: str) -> None:
    own = [address for address in _of_job(job) if address.user == os.geteuid()]
    for name, world in status_socket.ask(own, whole=False).items():
        for status in world.statuses.values():
            print(name, world.size, wire.encode(status), flush=True)


def _completed(world: Answers) -> list[Status]:
    return [world.statuses.get(rank) or Status(rank, "", 0) for rank in range(world.size)]


def _job_id(statuses: Sequence[Status], asked: str | None) -> str | None:
    return next((status.job for status in statuses if status.job), asked)


def _is_live(status: Status) -> bool:
    return status.state in ("runs", "waits")


def _now(status: Status) -> str:
    if status.state == "waits":
        group = f" of {status.group_label}" if status.group_label else ""
        return f"waits in {status.operation}{group}, at {status.where}"
    if status.state == "runs" and status.detail:
        return f"waits for {status.detail}, at {status.where}"
    return f"runs at {status.where}" if status.state == "runs" else absence(status)


def _has_share(status: Status) -> bool:
    return _is_live(status) and not math.isnan(status.share)


def _awaited(statuses: Sequence[Status]) -> list[Status]:
    """Find the one rank, or the one node, that the others spend their time waiting for."""

    def share(status: Status) -> float:
        return status.share if _is_live(status) else 0.0

    def stands_out(few: Sequence[Status]) -> bool:
        others = [share(status) for status in statuses if status not in few]
        highest = max(map(share, few))
        is_apart = bool(others) and highest + _STANDS_OUT / 2 <= min(others)
        return is_apart and highest + _STANDS_OUT <= statistics.median(others)

    least = min(statuses, key=share)
    waiting = [status for status in statuses if status.waited > 1]
    if len(waiting) == len(statuses) - 1:  # a stall, which the last minute may not show yet
        return [status for status in statuses if status.waited <= 1]
    if stands_out([least]):
        return [least]
    node = [status for status in statuses if status.host == least.host]
    return node if least.host and stands_out(node) else []


def _name(awaited: Sequence[Status]) -> str:
    return f"{awaited[0].host} ({ranks_of(awaited)})" if len(awaited) > 1 else ranks_of(awaited)


def _as_data(statuses: Sequence[Status], asked: str | None) -> dict[str, object]:
    ranks = [
        {
            "rank": status.rank,
            "host": status.host or None,
            "pid": status.pid or None,
            "state": status.state,
            "waiting": status.share if _has_share(status) else None,
            "now": _now(status),
        }
        for status in statuses
    ]
    return {
        "job": _job_id(statuses, asked),
        "uptime": max(status.uptime for status in statuses),
        "ranks": ranks,
        "awaited": _name(awaited) if (awaited := _awaited(statuses)) else None,
    }


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if not minutes:
        return f"{seconds:.0f} s"
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


def _row(ranks: Sequence[Status], now: str) -> list[str]:
    hosts = {status.host for status in ranks if status.host}
    shares = [status.share for status in ranks if _has_share(status)]
    return [
        name_ranks((status.rank for status in ranks), most=3).partition(" ")[2],
        _count(len(hosts), "node") if len(hosts) > 1 else next(iter(hosts), "?"),
        f"{statistics.mean(shares):.0%}" if shares else "-",
        now,
    ]


def render(statuses: Sequence[Status], asked: str | None = None) -> str:
    nodes = _count(len({status.host for status in statuses if status.host}), "node")
    title = f"job {_job_id(statuses, asked) or 'without an id'}: {len(statuses)} ranks on {nodes}"
    if uptime := max(status.uptime for status in statuses):
        title += f", up {_duration(uptime)}"
    awaited = _awaited(statuses)
    usual = statistics.median(status.share for status in statuses)

    def row_order(status: Status) -> tuple[bool, bool]:
        return status not in awaited, status.share + _STANDS_OUT > usual

    # The awaited ranks, and those that wait much less than most, get rows of their own.
    groups = alike(statuses, lambda each: (_now(each), row_order(each)))
    groups.sort(key=lambda ranks: (_is_live(ranks[0]), row_order(ranks[0]), -len(ranks)))
    shown = sorted(groups[:_MOST_ROWS], key=lambda ranks: (-len(ranks), ranks[0].rank))
    rows = [_row(ranks, _now(ranks[0])) for ranks in shown]
    if rest := [status for ranks in groups[_MOST_ROWS:] for status in ranks]:
        rows.append(_row(rest, f"in {_count(len(groups) - _MOST_ROWS, 'other place')}"))
    lines = [title, format_table([["ranks", "host", "waiting", "now"], *rows])]
    if awaited:
        lines.append(f"The others wait for {_name(awaited)}.")
    return "\n".join(lines)


if __name__ == "__main__":
    _print_own_ranks(sys.argv[1])
