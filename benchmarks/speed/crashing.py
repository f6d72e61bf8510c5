"""Takes a step, after which rank 1 raises, once. Prints the time of that and of the next step."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    if step == 0 and dist.get_rank() == 1:
        print(time.time())
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
time.sleep(0.2)  # under any launcher, an exit right after a collective can abort in gloo
dist.destroy_process_group()
