"""turns.py TURNS: trains for a turn, prints a step's mean time and the pids, and is suspended."""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = 400  # enough for a few of the watch's samples

dist.init_process_group("gloo")
pids = [0] * dist.get_world_size()
dist.all_gather_object(pids, os.getpid())
own, _ = dist.new_subgroups(1)
for _ in range(20_000):  # which fills the recorder
    dist.all_reduce(torch.ones(1), group=own)
model = DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1 + int(sys.argv[1])):
    start = time.perf_counter()
    for _ in range(STEPS):
        model(torch.ones(64, 256)).sum().backward()
        optimizer.step()
    seconds = (time.perf_counter() - start) / STEPS
    if dist.get_rank() == 0:
        print(json.dumps([seconds, pids]), flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
dist.destroy_process_group()
