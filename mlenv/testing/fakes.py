"""A registry that knows nothing of the real launcher, and `fake_launcher()` to give it another."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlenv import env
from mlenv.core.fields import DOTENV, LOCAL_RANK, RANK, SETTINGS, WORLD_SIZE
from mlenv.core.values import Values
from mlenv.detection import clouds
from mlenv.detection.base import Launcher
from mlenv.errors import ConfigError, call_site
from mlenv.registry import inheritance
from mlenv.registry.checks import check_ranges
from mlenv.registry.setters import before_init, number
from mlenv.registry.state import state
from mlenv.registry.writes import undoing


@contextlib.contextmanager
def isolated(variables: Mapping[str, str | None]) -> Iterator[None]:
    """For one block, hide all that mlenv would read, and set `variables`. None unsets one."""
    with before_init("A clean registry"):
        before = state.snapshot()
        changes = {**_to_clean_environment(), **variables}
        state.start_afresh(changes, import_directory=None)
    try:
        yield
    finally:
        env.shutdown()
        env.reset()
        state.restore(before, changes)


def _to_clean_environment() -> dict[str, str | None]:
    """Return the changes that undo assignments, and hide launchers, mlenv's settings and `.env`."""
    data = state.data
    undone = undoing(data.writes, os.environ)
    changes = {name: text for name, text in undone.items() if name in data.declared}
    hidden = {inheritance.VARIABLE, *(field.variable for field in SETTINGS)}
    hidden |= {name for name in os.environ if name.startswith("MLENV_")}
    hidden |= {name for launcher in data.launchers for name in launcher.variables()}
    changes.update(dict.fromkeys(hidden))
    changes[DOTENV.variable] = ""
    return changes


def launcher_named(name: str) -> Launcher:
    launchers = {launcher.name: launcher for launcher in state.data.launchers}
    if name not in launchers:
        raise ConfigError(
            f"{name!r} (from {call_site()}) is no launcher. Use {', '.join(launchers)}."
        )
    return launchers[name]


def variables_of(name: str, rank: FakeRank) -> dict[str, str]:
    """Return the variables that the named launcher would give to `rank`."""
    launcher = launcher_named(name)
    table = {
        variable: getattr(rank, field.name, None) for field, variable in launcher.table.items()
    }
    variables = {**table, **_beyond_table(launcher, rank)}
    return {
        variable: json.dumps(value) if isinstance(value, list | dict) else str(value)
        for variable, value in variables.items()
        if value is not None
    }


@contextlib.contextmanager
def fake_launcher(
    name: str, *, rank: int = 0, world_size: int = 1, num_nodes: int | None = None
) -> Iterator[dict[str, str]]:
    """For one block, be `rank` of a job that the named launcher started.

    The real launcher, `.env` and earlier assignments are hidden meanwhile. The hosts are `node01`
    and so on, and ranks fill them in order. No other rank exists, so this is not for `init()`.

    Args:
        name: A launcher's, such as "slurm" or "torchrun".
        rank: The global rank.
        world_size: The number of ranks.
        num_nodes: By default 1, or `world_size` where the launcher starts a process per node.

    Yields:
        The variables that it has set.

    Raises:
        ConfigError: The launcher is unknown, or cannot start such a job.

    Example:
        with fake_launcher("slurm", rank=5, world_size=8, num_nodes=2):
            assert env.get_local_rank() == 1
    """
    launcher = launcher_named(name)
    check_ranges(Values(number(RANK, rank), number(WORLD_SIZE, world_size)))
    counts = _ranks_by_node(launcher, world_size, num_nodes)
    with tempfile.TemporaryDirectory(prefix="mlenv-") as directory:
        fake = FakeRank(rank, counts, _numbered_hosts(len(counts)), directory)
        variables = variables_of(name, fake)
        # Also hide those of a real job that mlenv does not read, since the code under test may.
        prefixes = tuple(prefix for each in state.data.launchers for prefix in each.prefixes)
        real = dict.fromkeys(variable for variable in os.environ if variable.startswith(prefixes))
        with isolated(real | variables):
            yield variables


def _ranks_by_node(launcher: Launcher, world_size: int, num_nodes: int | None) -> list[int]:
    """Share the ranks out as evenly as can be, with the larger shares first."""
    can_share_a_node = RANK in launcher.table or LOCAL_RANK in launcher.table
    fewest = 1 if can_share_a_node else world_size
    most = 1 if launcher.is_single_node else world_size
    nodes = fewest if num_nodes is None else num_nodes
    if type(nodes) is not int or not fewest <= nodes <= most:
        raise ConfigError(
            f"{launcher.name} cannot start world_size={world_size} on num_nodes={num_nodes} (from "
            f"{call_site()}). Give each node a rank, or exactly one where the launcher starts a "
            "process per node."
        )
    share, left_over = divmod(world_size, nodes)
    return [share + 1 if node < left_over else share for node in range(nodes)]


@dataclass(frozen=True)
class FakeRank:
    """A rank of a job whose ranks fill the nodes in order. An attribute has its field's name."""

    rank: int
    counts: Sequence[int]  # of ranks, by node
    hosts: Sequence[str]
    directory: str  # for host files
    master_port: int = 29500
    job_id: str = "4242"
    restart_count: int = 0

    @property
    def world_size(self) -> int:
        return sum(self.counts)

    @property
    def num_nodes(self) -> int:
        return len(self.counts)

    @property
    def node_rank(self) -> int:
        return bisect.bisect_right(list(itertools.accumulate(self.counts)), self.rank)

    @property
    def local_rank(self) -> int:
        return self.rank - sum(self.counts[: self.node_rank])

    @property
    def local_world_size(self) -> int:
        return self.counts[self.node_rank]

    @property
    def master_addr(self) -> str:
        return self.hosts[0]

    def host_file(self, *first: str) -> str:
        """Write a file with the lines `first` and then each rank's host, and return its path."""
        lines = list(first)
        for host, count in zip(self.hosts, self.counts, strict=True):
            lines += [host] * count
        path = os.path.join(self.directory, "-".join(("hosts", *first)))
        with open(path, "w") as file:
            file.writelines(f"{line}\n" for line in lines)
        return path


def _numbered_hosts(count: int) -> list[str]:
    return [f"node{number:02}" for number in range(1, count + 1)]


def _beyond_table(launcher: Launcher, rank: FakeRank) -> Mapping[str, object]:
    """Return what the launcher sets besides its table of one variable for each field.

    None takes a variable out, and a list or a dict becomes JSON.
    """
    match launcher.name:
        case "mlenv":
            return {"MLENV_RUN_ID": rank.job_id}
        case "slurm":
            return _of_slurm(rank)
        case "pals":
            return {"PBS_NODEFILE": rank.host_file(), "PALS_APID": f"app-{rank.job_id}"}
        case "jsrun":
            return {"LSB_DJOB_RANKFILE": rank.host_file("login")}
        case "kubeflow":
            return {"PET_NPROC_PER_NODE": "auto"}
        case "kubernetes":
            return {"MASTER_ADDR": rank.master_addr, "MASTER_PORT": rank.master_port}
        case "skypilot":
            return {"SKYPILOT_NODE_IPS": "\n".join(rank.hosts)}
        case "sagemaker":
            hosts = {"SM_HOSTS": list(rank.hosts), "SM_CURRENT_HOST": rank.hosts[rank.node_rank]}
            return {**hosts, **dict.fromkeys(launcher.table.values())}
        case "vertex":
            return _of_vertex(rank)
        case "awsbatch":
            return {
                "AWS_BATCH_JOB_ID": f"{rank.job_id}#{rank.rank}",
                "AWS_BATCH_JOB_ATTEMPT": 1,
                clouds.MAIN_INDEX: 0,
                clouds.MAIN_ADDRESS: rank.master_addr if rank.rank else None,
            }
    return {}


def _of_vertex(rank: FakeRank) -> Mapping[str, object]:
    first, *others = (f"{host}:{rank.master_port}" for host in rank.hosts)
    cluster = {"workerpool0": [first], "workerpool1": others}
    if rank.rank == 0:
        task = {"type": "workerpool0", "index": 0}
    else:
        task = {"type": "workerpool1", "index": rank.rank - 1}
    return {"CLUSTER_SPEC": {"cluster": cluster, "task": task}}


def _of_slurm(rank: FakeRank) -> Mapping[str, object]:
    runs = [(count, len(list(nodes))) for count, nodes in itertools.groupby(rank.counts)]
    counts = ",".join(f"{count}(x{nodes})" if nodes > 1 else str(count) for count, nodes in runs)
    first = rank.rank - rank.local_rank  # on its node
    nodelist = ",".join(rank.hosts)
    if rank.num_nodes > 1 and rank.hosts == _numbered_hosts(rank.num_nodes):
        nodelist = f"node[01-{rank.num_nodes:02}]"
    return {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), nodelist),
        **dict.fromkeys(("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), counts),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), rank.num_nodes),
        "SLURM_NTASKS": rank.world_size,
        "SLURM_STEP_ID": 0,
        "SLURM_GTIDS": ",".join(map(str, range(first, first + rank.local_world_size))),
        "SLURMD_NODENAME": rank.hosts[rank.node_rank],
        "SLURM_RESTART_COUNT": None,
    }
