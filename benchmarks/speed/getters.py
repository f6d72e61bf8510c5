"""The time for a getter and its peer, and the number of graphs under torch.compile."""

import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import dotenv
import torch
import torch.distributed as dist

from mlenv import env

CALLS = 50_000
PEER = "int(os.environ.get('RANK', 0))"
STEPS = env.declare("STEPS", int)


def compare(ours: str, peer: str = PEER) -> list[float]:
    names = {"env": env, "dist": dist, "os": os, "STEPS": STEPS}
    timers = [timeit.Timer(statement, globals=names) for statement in (ours, peer)]
    runs = [[timer.timeit(CALLS) for timer in timers] for _ in range(9)]
    return [min(column) / CALLS * 1e9 for column in zip(*runs, strict=True)]


def fill_environment(size: int) -> None:
    """A getter's check of its cache grows with the number of variables."""
    for name in sorted(os.environ.keys() - {"RANK", "WORLD_SIZE", "STEPS"}):
        del os.environ[name]
    os.environ.update({f"FILLER_{number}": "text" for number in range(size - len(os.environ))})


def many_variables(count: int) -> list[float]:
    """Milliseconds to declare and read variables beside as many keys, and for python-dotenv."""
    keys = [f"KEY_{number}" for number in range(count)]
    names = keys[::2] + [f"UNSET_{number}" for number in range(count // 2)]

    def ours() -> None:
        env.reset()  # which forgets the file
        for variable in [env.declare(name, int, default=0) for name in names]:
            variable.get()

    def peer() -> None:
        values = dotenv.dotenv_values(path)
        for name in names:
            int(values.get(name) or 0)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, ".env")
        path.write_text("".join(f"{key}=1\n" for key in keys))
        os.environ["MLENV_DOTENV"] = str(path)
        runs = [[timeit.timeit(each, number=1) for each in (ours, peer)] for _ in range(5)]
        del os.environ["MLENV_DOTENV"]
    env.reset()
    return [min(column) * 1e3 for column in zip(*runs, strict=True)]


COUNT_CALLS = """
import cProfile
from mlenv.env import get_rank

with cProfile.Profile() as profile:
    get_rank()
functions = [entry for entry in profile.getstats() if not isinstance(entry.code, str)]
print(sum(entry.callcount for entry in functions if "/mlenv/" in entry.code.co_filename))
"""


def count_calls() -> int:
    """The calls of mlenv's own functions in the first `get_rank()` of a lone process."""
    return int(subprocess.check_output([sys.executable, "-c", COUNT_CALLS], timeout=60))


def count_graphs() -> int:
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x: torch.Tensor) -> torch.Tensor:
        return (x + env.get_rank()) * env.get_world_size() + env.get_local_rank()

    step(torch.ones(1))
    return len(graphs)


first_calls = count_calls()
os.environ.update(RANK="0", WORLD_SIZE="1", STEPS="1000")
fill_environment(50)
others = {"`get_rank()` before `init()`": compare("env.get_rank()")}
with env.init():
    calls = ("get_rank()", "get_world_size()", "is_master()")
    fast = {call: compare(f"env.{call}", "dist.get_rank()") for call in calls}
    for size in (50, 200):
        fill_environment(size)
        others[f"`get_local_rank()`, {size} variables"] = compare("env.get_local_rank()")
        others[f"`Variable.get()`, {size} variables"] = compare("STEPS.get()")
    graphs = count_graphs()
many = {count: many_variables(count) for count in (100, 1000)}
found = {"fast": fast, "others": others, "graphs": graphs, "many": many, "calls": first_calls}
print(json.dumps(found))
