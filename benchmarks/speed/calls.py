"""On two ranks: the public calls and commands that no other part times, each beside a peer."""

import contextlib
import io
import json
import logging
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import dotenv
import torch
import torch.distributed as dist

from mlenv import env

Call = Callable[[], object]
found: dict[str, tuple[float, float, str, float]] = {}


def compare(what: str, ours: Call, peer: Call, most: float, times: int = 1) -> None:
    pairs = [[timeit.timeit(each, number=times) / times for each in (ours, peer)] for _ in range(7)]
    medians = [statistics.median(column) for column in zip(*pairs, strict=True)]
    factor, unit = (1e3, "ms") if medians[0] > 1e-3 else (1e6, "µs")
    found[what] = (factor * medians[0], factor * medians[1], unit, most)


def command(*words: str) -> Call:
    alone = {name: os.environ[name] for name in ("PATH", "RES_OPTIONS") if name in os.environ}
    return lambda: subprocess.run(
        [sys.executable, *words], env=alone, capture_output=True, check=True
    )


def between_ranks() -> None:
    def block() -> None:
        with env.master_first():
            pass

    compare("`barrier()` / torch's", env.barrier, dist.barrier, 1.5, 50)
    compare("`master_first()` / torch's `barrier()`", block, dist.barrier, 5, 50)
    for name, obj, times in (("a number", 1, 50), ("20 MB", bytes(20 * 10**6), 1)):
        compare(
            f"`broadcast()` of {name} / `broadcast_object_list`",
            lambda obj=obj: env.broadcast(obj),
            lambda obj=obj: dist.broadcast_object_list([obj]),
            3,
            times,
        )
    compare(
        "`all_gather()` of a number / `all_gather_object`",
        lambda: env.all_gather(1),
        lambda: dist.all_gather_object([0, 0], 1),
        3,
        50,
    )
    large = torch.ones(5 * 10**6)
    compare(
        "`all_reduce()` of 20 MB / torch's on a copy",
        lambda: env.all_reduce(large),
        lambda: dist.all_reduce(large.clone()),
        2,
    )


def in_a_session() -> None:
    def by_hand() -> None:
        if dist.get_rank() == 0:
            print("text")

    with contextlib.redirect_stdout(io.StringIO()):
        compare("`print_master()` / by hand", lambda: env.print_master("text"), by_hand, 2, 5000)
        compare(
            "`@master_only` / by hand", env.master_only(lambda: print("text")), by_hand, 2, 5000
        )
    record = logging.makeLogRecord({"levelno": logging.INFO})
    ours = env.RankFilter()
    compare(
        "`RankFilter` / making the record",
        lambda: ours.filter(record),
        lambda: logging.makeLogRecord({}),
        1,
        5000,
    )
    for call in (env.topology, env.get_device, env.get_time_left, env.get_job_id):
        compare(f"`{call.__name__}()` / `dict(os.environ)`", call, lambda: dict(os.environ), 1, 500)


def settings() -> None:
    def scope() -> None:
        with env.scoped(rank=0, world_size=1):
            env.get_rank()

    def assign() -> None:
        env.set_dist(0, 0, 1, 1, "127.0.0.1", 20500)
        env.reset()

    def copy() -> object:
        return dict(os.environ)

    compare("`scoped()` and a getter / `dict(os.environ)`", scope, copy, 20, 50)
    compare("`set_dist()` and `reset()` / the same", assign, copy, 20, 50)
    compare("`resolve()` / the same", lambda: env.resolve(os.environ), copy, 10, 50)
    for count in (10, 1000):
        path = Path(f"{count}.env")
        keys = [f"KEY_{count}_{number}" for number in range(count)]
        path.write_text("".join(f"{key}=1\n" for key in keys))

        def load(path: Path = path) -> None:
            env.load_dotenv(path)
            env.reset()

        def by_dotenv(path: Path = path, keys: list[str] = keys) -> None:
            dotenv.load_dotenv(path)
            for key in keys:
                del os.environ[key]

        compare(f"`load_dotenv()` of {count} keys / python-dotenv's", load, by_dotenv, 3)
        env.load_dotenv(path)
        for key in keys:
            env.declare(key, int)
        for call in (env.settings, env.explain):
            what = f"`{call.__name__}()` of {count} / python-dotenv's reading"
            compare(what, call, lambda path=path: dotenv.dotenv_values(path), 5)
        env.reset()


with env.init() as context:
    between_ranks()
    in_a_session()
if context.rank == 0:
    settings()
    imports_torch = command("-c", "import torch")
    compare("`mlenv show` / `import torch`", command("-m", "mlenv", "show"), imports_torch, 1 / 5)
    compare("`mlenv doctor` / the same", command("-m", "mlenv", "doctor"), imports_torch, 1.5)
    print(json.dumps(found))
