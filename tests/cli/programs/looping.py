"""looping.py slow RANK | asleep: a job to look at. It ends when there is a file named `end`."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mlenv import env


def read_shard(seconds):
    time.sleep(seconds)


with env.init(timeout=120) as ctx:
    Path(f"pid-of-rank-{ctx.rank}").write_text(str(os.getpid()))
    Path(f"ready-{os.getpid()}").write_text(env.get_job_id() or "")
    if sys.argv[1] == "asleep":
        read_shard(120)
    flag = torch.zeros(1)
    while not flag:
        read_shard(0.2 if ctx.rank == int(sys.argv[2]) else 0.01)
        flag += Path("end").exists()
        dist.all_reduce(flag)
