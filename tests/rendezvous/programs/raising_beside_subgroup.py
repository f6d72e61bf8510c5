"""Rank 0 raises while a subgroup's collective is pending."""

import time

import torch
import torch.distributed as dist

from mlenv import env

with env.init() as ctx:
    group = dist.new_group()
    if ctx.rank == 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
    raise KeyError("mine")
