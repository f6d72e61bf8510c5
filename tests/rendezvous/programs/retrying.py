"""Calls init() until the others have come."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

from mlenv import RendezvousError, env

real = dist.init_process_group


def announced(*arguments, **options):
    Path("connecting").touch()  # for stuck.py
    real(*arguments, **options)


dist.init_process_group = announced
for _ in range(60):
    try:
        ctx = env.init(rendezvous_timeout=1)
        break
    except RendezvousError as error:
        print("failed:", error, flush=True)
        while Path("pause").exists():
            time.sleep(0.02)
            assert not dist.is_initialized() or time.sleep(0.1) or not dist.is_initialized()
with ctx:
    total = torch.tensor([ctx.rank + 1])
    dist.all_reduce(total)
    print("sum", total.item(), flush=True)
assert not dist.is_initialized()
