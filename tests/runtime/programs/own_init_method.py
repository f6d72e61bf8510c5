"""An init method that numbers the ranks itself, as XLA's does. Prints this rank's number."""

import os

import torch.distributed as dist

from mlenv import env


def in_reverse(url, **options):
    return iter([(dist.FileStore("store", 2), 1 - given, 2)])


given = env.get_rank()
dist.register_rendezvous_handler("reverse", in_reverse)
env.set_init_method("reverse://")
with env.init() as ctx:
    env.barrier()
    print(ctx.rank, env.get_rank(), os.environ["RANK"], ctx.is_master)
