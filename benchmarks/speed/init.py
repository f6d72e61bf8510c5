"""Milliseconds from a common start until the last rank has its group, with mlenv and without."""

import json
import os
import statistics
import time
from datetime import timedelta

import torch.distributed as dist

from mlenv import env

rank, size = env.get_rank(), env.get_world_size()
referee = dist.TCPStore("127.0.0.1", env.get_master_port(), size, rank == 0, timedelta(seconds=60))
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # each round has a port of its own


def from_everyone(name: str, text: object) -> list[str]:
    referee.set(f"{name}/{rank}", str(text))
    return [referee.get(f"{name}/{other}").decode() for other in range(size)]


def measure(name: str, begin: object, end: object) -> float:
    os.environ["MASTER_PORT"] = from_everyone(f"port {name}", env.get_random_port())[0]
    start = time.perf_counter()
    begin("gloo")
    slowest = max(map(float, from_everyone(f"time {name}", time.perf_counter() - start)))
    end()
    return 1000 * slowest


pairs = [
    (
        measure(f"mlenv {turn}", env.init, env.shutdown),
        measure(f"torch {turn}", dist.init_process_group, dist.destroy_process_group),
    )
    for turn in range(15)
]
if rank == 0:
    columns = list(zip(*pairs, strict=True))
    print(json.dumps([list(map(pick, columns)) for pick in (statistics.median, min)]))
    time.sleep(1)  # the others may still be reading from the referee
