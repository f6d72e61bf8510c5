"""hanging.py one|all|early: hangs once. Prints the time of that, and of the next step."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

IS_FIRST_ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

if IS_FIRST_ATTEMPT and sys.argv[1] == "early" and os.environ["RANK"] == "1":
    print(time.time(), flush=True)
    time.sleep(600)
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100 if IS_FIRST_ATTEMPT else 1):
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
if dist.get_rank() == 1:
    print(time.time(), flush=True)
if IS_FIRST_ATTEMPT and (dist.get_rank() == 1 or sys.argv[1] == "all"):
    time.sleep(600)
model(torch.randn(8, 64)).square().mean().backward()
time.sleep(0.2)  # under any launcher, an exit right after a collective can abort in gloo
dist.destroy_process_group()
