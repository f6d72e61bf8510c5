"""On two ranks: the cost of the stall watch, `should_stop()`, `all_reduce()` and `mlenv status`."""

import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable

import torch
import torch.distributed as dist

from mlenv import env
from mlenv.core.threads import running_threads

METRICS = {f"metric {number}": number / 7 for number in range(20)}
ONE, STEPS = torch.ones(1), itertools.count()


def best(call: Callable[[], object], times: int) -> float:
    return min(timeit.repeat(call, number=times, repeat=7)) / times


def seconds_of_our_threads() -> float:
    assert running_threads, "the watch's threads are not found"
    listed = {each.ident for each in threading.enumerate() if each.name.startswith("mlenv-")}
    clocks = map(time.pthread_getcpuclockid, listed | running_threads)
    return sum(map(time.clock_gettime, clocks))


def share_of_a_core(work: Callable[[], object]) -> float:
    """Their CPU time bounds what they take from a step, and is far steadier than a difference."""
    before, start = seconds_of_our_threads(), time.perf_counter()
    work()
    return (seconds_of_our_threads() - before) / (time.perf_counter() - start)


def seconds_of(command: list[str]) -> float:
    return timeit.timeit(lambda: subprocess.run(command, capture_output=True, check=True), number=1)


def train() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    for _ in range(3000):
        model(torch.ones(64, 256)).sum().backward()


with env.init():
    for _ in range(20_000):
        dist.all_reduce(ONE)
    found = {
        "idle": 100 * share_of_a_core(lambda: time.sleep(10)),
        "training": 100 * share_of_a_core(train),
        "should_stop": [
            1e6 * best(lambda: env.should_stop(next(STEPS)), 20_000),
            1e6 * best(lambda: dist.all_reduce(ONE), 100),
        ],
    }
    for _ in range(2000):
        group = dist.new_group()
        dist.barrier(group)  # or a fast rank closes it while the other still connects
        dist.destroy_process_group(group)
    found["after 2,000 groups"] = 100 * share_of_a_core(lambda: time.sleep(10))
    found["waiting"] = 100 * share_of_a_core(
        lambda: (time.sleep(10 * env.get_rank()), env.barrier())
    )
    command = [sys.executable, "-m", "mlenv", "status"], [sys.executable, "-c", "import torch"]
    with env.master_first():
        if env.is_master():
            runs = [[seconds_of(each) for each in command] for _ in range(5)]
            found["status"] = [statistics.median(column) for column in zip(*runs, strict=True)]
    pairs = [
        (
            best(lambda: env.all_reduce(METRICS, "mean"), 10),
            best(lambda: [dist.all_reduce(ONE) for _ in METRICS], 3),
        )
        for _ in range(5)
    ]
    found["metrics"] = [1e3 * statistics.median(column) for column in zip(*pairs, strict=True)]
    env.print_master(json.dumps(found))
