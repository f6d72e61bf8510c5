"""Takes a step and prints the memory and open files above it. A rank crashes while it may."""

import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def fact(pid, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 8))
model(torch.randn(2, 8)).sum().backward()
if dist.get_rank() == 0:
    zygote = fact(os.getppid(), "PPid")
    for name, pid in (("zygote", zygote), ("launcher", fact(zygote, "PPid"))):
        print(name, fact(pid, "RssAnon"), len(os.listdir(f"/proc/{pid}/fd")))
dist.barrier()
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if restarts < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
    assert dist.get_rank() != restarts % dist.get_world_size()
dist.barrier()
dist.destroy_process_group()
