"""Fails its first ten attempts, on each rank in turn."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mlenv import env

attempt = len(list(Path().glob("joined-*")))
with env.init(timeout=60, rendezvous_timeout=60) as ctx:
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    if ctx.rank == attempt % 2:
        Path(f"joined-{attempt}").touch()
        os._exit(attempt < 10)
    elif attempt < 10:
        time.sleep(60)  # until this node's agent notices the other's restart
