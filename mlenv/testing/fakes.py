"""A registry that knows nothing of the real launcher, and `fake_launcher()` to give it another."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping

from mlenv import env
from mlenv.core.fields import DOTENV, LOCAL_RANK, RANK, SETTINGS, WORLD_SIZE
from mlenv.core.values import Values
from mlenv.errors import ConfigError, call_site
from mlenv.launchers.base import Launcher
from mlenv.launchers.fake_rank import FakeRank, numbered_hosts
from mlenv.registry import inheritance
from mlenv.registry.resolution import check_ranges
from mlenv.registry.setters import before_init, number
from mlenv.registry.state import held, state


@contextlib.contextmanager
def isolated(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Leave only `variables` of all that mlenv reads, and put everything back afterwards."""
    with before_init("A clean registry"):
        before = state.snapshot()
        data = before.data
        hidden = {inheritance.VARIABLE, *(field.variable for field in SETTINGS)}
        hidden |= {name for name in os.environ if name.startswith("MLENV_")}
        hidden |= {name for launcher in data.launchers for name in launcher.variables()}
        assigned = held(data.writes, os.environ)
        changes = {
            name: write.previous for name, write in assigned.items() if name in data.declared
        }
        changes |= {**dict.fromkeys(hidden), DOTENV.variable: "", **variables}
        state.start_afresh(changes, import_directory=None)
    try:
        yield
    finally:
        env.shutdown()
        env.reset()
        state.restore(before, changes)


def launcher_named(name: str) -> Launcher:
    launchers = {launcher.name: launcher for launcher in state.data.launchers}
    if name not in launchers:
        raise ConfigError(
            f"{name!r} (from {call_site()}) is no launcher. Use {', '.join(launchers)}."
        )
    return launchers[name]


def variables_of(name: str, rank: FakeRank) -> dict[str, str]:
    launcher = launcher_named(name)
    table = {variable: getattr(rank, f.name, None) for f, variable in launcher.table.items()}
    variables = {**table, **launcher.fake(rank)}
    return {
        variable: json.dumps(value) if isinstance(value, list | dict) else str(value)
        for variable, value in variables.items()
        if value is not None
    }


@contextlib.contextmanager
def fake_launcher(
    name: str, *, rank: int = 0, world_size: int = 1, num_nodes: int | None = None
) -> Iterator[dict[str, str]]:
    """For one block, be `rank` of a job that the named launcher started. Yields its variables.

    The hosts are `node01` and so on. No other rank exists, so this is not for `init()`.
    """
    launcher = launcher_named(name)
    check_ranges(Values(number(RANK, rank), number(WORLD_SIZE, world_size)))
    fewest = 1 if launcher.table.keys() & {RANK, LOCAL_RANK} else world_size
    most = 1 if launcher.is_single_node else world_size
    nodes = fewest if num_nodes is None else num_nodes
    if type(nodes) is not int or not fewest <= nodes <= most:
        raise ConfigError(
            f"{name} cannot start world_size={world_size} on num_nodes={num_nodes} (from "
            f"{call_site()}). Give each node a rank, or exactly one where the launcher starts a "
            "process per node."
        )
    counts = [world_size // nodes + (node < world_size % nodes) for node in range(nodes)]
    with tempfile.TemporaryDirectory(prefix="mlenv-") as directory:
        variables = variables_of(name, FakeRank(rank, counts, numbered_hosts(nodes), directory))
        # Also what mlenv does not read, since the code under test may.
        prefixes = tuple(prefix for each in state.data.launchers for prefix in each.prefixes)
        real = dict.fromkeys(variable for variable in os.environ if variable.startswith(prefixes))
        with isolated(real | variables):
            yield variables
