"""Milliseconds that `all_reduce()` of 20 metrics costs one of 8,192 made-up ranks, and one of 8."""

import json
import timeit

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlenv import env

METRICS = {f"metric {number}": number / 7 for number in range(20)}


def milliseconds(world_size: int) -> float:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    dist.all_reduce = lambda tensor, *_, **__: tensor.mul_(world_size)  # the ranks hold the same
    assert env.all_reduce(METRICS)["metric 7"] == world_size
    best = min(timeit.repeat(lambda: env.all_reduce(METRICS, "mean"), number=50, repeat=9))
    dist.destroy_process_group()
    return 1e3 * best / 50


print(json.dumps([milliseconds(8192), milliseconds(8)]))
