"""A job that knows nothing of mlenv. With --pss it prints the whole launch's memory in MiB."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
if "--pss" in sys.argv:
    __import__("memory").report()  # no part of the timed script
dist.destroy_process_group()
