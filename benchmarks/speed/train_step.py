"""A job that knows nothing of mlenv: builds DDP and AdamW, and takes one step."""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(8, 64)).square().mean().backward()
optimizer.step()
if "--clock" in sys.argv and dist.get_rank() == 0:
    print(time.time())
if "--pss" in sys.argv:
    import memory

    memory.report()
time.sleep(0.2)  # under any launcher, an exit right after a collective can abort in gloo
dist.destroy_process_group()
