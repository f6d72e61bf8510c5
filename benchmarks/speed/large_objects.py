"""On two ranks: seconds for `all_gather()` of 200 MB, and for torch's `all_gather_object`.

An argument names another number of MB. With `--cpu`, rank 0's CPU time is taken, not the clock's.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from mlenv import env

parser = argparse.ArgumentParser()
parser.add_argument("megabytes", type=int, nargs="?", default=200)
parser.add_argument("--cpu", action="store_true")
arguments = parser.parse_args()
clock = time.process_time if arguments.cpu else time.perf_counter


def by_torch(obj: object) -> None:
    dist.all_gather_object([None] * dist.get_world_size(), obj)


def seconds_of(gather: Callable[[object], object], obj: object) -> float:
    dist.barrier()
    start = clock()
    gather(obj)
    return clock() - start


def medians(obj: object) -> list[float]:
    """Take turns, so that a slow spell of the machine hits both."""
    pairs = [(seconds_of(env.all_gather, obj), seconds_of(by_torch, obj)) for _ in range(5)]
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


with env.init():
    tensor = torch.rand(arguments.megabytes * 10**6 // 4)
    objects = {"a tensor": tensor, "an array": tensor.numpy(), "bytes": tensor.numpy().tobytes()}
    env.print_master(json.dumps({name: medians(obj) for name, obj in objects.items()}))
