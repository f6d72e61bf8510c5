"""raising.py with|if: rank 0 raises while a collective is pending."""

import contextlib
import sys
import time

import torch

from mlenv import env

with env.init() if sys.argv[1] == "with" else contextlib.nullcontext(env.init()):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    if env.get_rank() == 1:
        time.sleep(600)
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
    raise KeyError("mine")
