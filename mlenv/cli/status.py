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
from mlenv.job.culprits import alike
from mlenv.job.stall_report import absence, jobs_idle, ranks_of
from mlenv.job.status import State, Status
from mlenv.job.status_socket import Address, World
from mlenv.runtime.slurm_job import NOT_STARTED, SQUEUE_TIME_LIMIT, run_command

_MOST_ROWS = 12
_STANDS_OUT = 0.3  # by this much less of its time spent waiting
_STALLED_AFTER = 1.0  # seconds in one wait
_TIME_FOR_SRUN = 9.0
_WHEN_JOBS_SHOW = "A script shows under mlenv run, and any other job after init()."


def main(job: str | None, *, as_json: bool) -> int:
    """Show that job, or else each that has a rank on this host. Return the exit status."""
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


def _find(job: str | None) -> list[World]:
    here = _of_job(job)
    host = socket.gethostname()
    if own := [address for address in here if address.user == os.geteuid()]:
        return status_socket.merged(status_socket.ask(own))
    if here and job:
        raise MlenvError(f"job {job} is another user's. Only its own user can ask.")
    if job and is_digits(job) and (worlds := _ask_through_slurm(job)):
        return worlds
    problem = f"job {job} has no rank" if job else "no job of yours has a rank"
    raise MlenvError(
        f"{problem} on {host}. {_WHEN_JOBS_SHOW} From a login node, give its Slurm id."
    )


def _ask_through_slurm(job: str) -> list[World]:
    # An allocation's variables, or the user's filters, would change what these commands do.
    prefixes = ("SLURM_", "SQUEUE_", "SRUN_")
    environ = {n: v for n, v in os.environ.items() if not n.startswith(prefixes) or "_CONF" in n}
    command = ["squeue", "-h", "-j", job, "-o", "%A %T %U %D"]
    listing = run_command(command, SQUEUE_TIME_LIMIT, environ)
    if listing.returncode == NOT_STARTED:
        return []
    rows = [line.split() for line in listing.stdout.splitlines()]
    row = next((row for row in rows if len(row) == 4 and row[0] == job), None)
    if row is None:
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
    worlds: dict[str, World] = defaultdict(World)
    for words in (line.split(" ", 2) for line in answer.stdout.splitlines()):
        if len(words) == 3 and (status := wire.decode(words[2].encode(), Status)):
            worlds[words[0]].size = int(words[1])
            worlds[words[0]].add(status)
    if not worlds:
        raise MlenvError(
            f"no rank of Slurm job {job} is watched. {_WHEN_JOBS_SHOW} {answer.stderr}".strip()
        )
    return status_socket.merged(worlds)


def _print_own_ranks(job: str) -> None:
    """Print a line for each rank on this node: its world's name and size, and its status."""
    own = [address for address in _of_job(job) if address.user == os.geteuid()]
    for name, world in status_socket.ask(own, whole=False).items():
        for status in world.statuses.values():
            print(name, world.size, wire.encode(status), flush=True)


def _completed(world: World) -> list[Status]:
    return [world.statuses.get(rank) or Status(rank) for rank in range(world.size)]


def _job_id(statuses: Sequence[Status], asked: str | None) -> str | None:
    return next((status.job.id for status in statuses if status.job.id), asked)


def _attempt(statuses: Sequence[Status]) -> int | None:
    return next((status.job.attempt for status in statuses if status.job.attempt), None)


def _uptime(statuses: Sequence[Status]) -> float:
    return max(status.job.uptime for status in statuses)


def _now(status: Status) -> str:
    if not status.is_live:
        return absence(status)
    if wait := status.wait:
        group = f" of {wait.group_label}" if wait.group_label else ""
        return f"waits in {wait.operation}{group}, at {status.where}"
    if status.detail:
        return f"waits for {status.detail}, at {status.where}"
    return f"runs at {status.where}"


def _has_share(status: Status) -> bool:
    return status.is_live and not math.isnan(status.share)


def _share(status: Status) -> float:
    """Return how much of its time a rank waits. One that does not answer is not waiting."""
    return status.share if _has_share(status) else 0.0


def _awaited(statuses: Sequence[Status]) -> list[Status]:
    """Find the one rank, or the one node, that the others spend their time waiting for."""
    not_stalled = [status for status in statuses if status.waited <= _STALLED_AFTER]
    if len(statuses) > 1 and len(not_stalled) == 1:  # which the last minute may not show yet
        return not_stalled
    if any(_is_unmeasured(status) for status in statuses):
        return []
    least = min(statuses, key=_share)
    if _stands_out([least], statuses):
        return [least]
    node = [status for status in statuses if status.host == least.host]
    return node if least.host and _stands_out(node, statuses) else []


def _is_unmeasured(status: Status) -> bool:
    return status.state is State.UNREACHED or (status.is_live and not _has_share(status))


def _stands_out(few: Sequence[Status], statuses: Sequence[Status]) -> bool:
    """Tell whether these wait much less than most of the others, and clearly less than each."""
    ranks = {status.rank for status in few}
    others = [_share(status) for status in statuses if status.rank not in ranks]
    if not others:
        return False
    highest = max(map(_share, few))
    is_apart = highest + _STANDS_OUT / 2 <= min(others)
    return is_apart and highest + _STANDS_OUT <= statistics.median(others)


def _name(awaited: Sequence[Status]) -> str:
    return f"{awaited[0].host} ({ranks_of(awaited)})" if len(awaited) > 1 else ranks_of(awaited)


def _as_data(statuses: Sequence[Status], asked: str | None) -> dict[str, object]:
    ranks = [
        {
            "rank": status.rank,
            "host": status.host or None,
            "pid": status.pid or None,
            "state": status.state.value,
            "waiting": status.share if _has_share(status) else None,
            "now": _now(status),
        }
        for status in statuses
    ]
    awaited = _awaited(statuses)
    return {
        "job": _job_id(statuses, asked),
        "uptime": _uptime(statuses),
        "attempt": _attempt(statuses),
        "since_progress": jobs_idle(statuses),
        "ranks": ranks,
        "awaited": _name(awaited) if awaited else None,
    }


def _count(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number} {thing}s"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else f"{seconds:.0f} s"


def _hosts(statuses: Sequence[Status]) -> set[str]:
    return {status.host for status in statuses if status.host}


def _title(statuses: Sequence[Status], asked: str | None) -> str:
    parts = [f"{_count(len(statuses), 'rank')} on {_count(len(_hosts(statuses)), 'node')}"]
    if uptime := _uptime(statuses):
        parts.append(f"up {_duration(uptime)}")
    if attempt := _attempt(statuses):
        parts.append(f"attempt {attempt}")
    idle = jobs_idle(statuses)
    if idle is not None:
        parts.append(f"last progress {_duration(idle)} ago")
    return f"job {_job_id(statuses, asked) or 'without an id'}: {', '.join(parts)}"


def _row(ranks: Sequence[Status], now: str) -> list[str]:
    hosts = _hosts(ranks)
    shares = [status.share for status in ranks if _has_share(status)]
    return [
        name_ranks((status.rank for status in ranks), most=3).partition(" ")[2],
        _count(len(hosts), "node") if len(hosts) > 1 else next(iter(hosts), "?"),
        f"{statistics.mean(shares):.0%}" if shares else "-",
        now,
    ]


def _rows(statuses: Sequence[Status], awaited: Sequence[Status]) -> list[list[str]]:
    """Return a row for the ranks in each place, and a last one for those that do not fit."""
    awaited_ranks = {status.rank for status in awaited}
    usual = statistics.median(map(_share, statuses))

    def ordinariness(status: Status) -> tuple[bool, bool]:
        """The awaited ranks, and those that wait much less than most, get rows of their own."""
        return status.rank not in awaited_ranks, _share(status) + _STANDS_OUT > usual

    groups = alike(statuses, lambda status: (_now(status), ordinariness(status)))
    groups.sort(key=lambda ranks: (ranks[0].is_live, ordinariness(ranks[0]), -len(ranks)))
    shown = sorted(groups[:_MOST_ROWS], key=lambda ranks: (-len(ranks), ranks[0].rank))
    rows = [_row(ranks, _now(ranks[0])) for ranks in shown]
    if rest := [status for ranks in groups[_MOST_ROWS:] for status in ranks]:
        rows.append(_row(rest, f"in {_count(len(groups) - _MOST_ROWS, 'other place')}"))
    return rows


def render(statuses: Sequence[Status], asked: str | None = None) -> str:
    """Return the screenful for one job, given each rank's status and the id that was asked for."""
    awaited = _awaited(statuses)
    table = [["ranks", "host", "waiting", "now"], *_rows(statuses, awaited)]
    lines = [_title(statuses, asked), format_table(table)]
    if awaited:
        lines.append(f"The others wait for {_name(awaited)}.")
    return "\n".join(lines)


if __name__ == "__main__":
    _print_own_ranks(sys.argv[1])
