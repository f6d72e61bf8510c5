"""What each framework's workers call."""

import atexit
import sys

import torch
import torch.distributed as dist

from mlenv import env

# Gloo may abort a process that exits with its group standing.
atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def numbers():
    return env.get_rank(), env.get_world_size(), env.get_local_rank()


def check(rank, world_size, local_rank):
    """The getters agree with the framework, and its group outlives a block of ours."""
    assert numbers() == (rank, world_size, local_rank), env.explain()
    group = dist.group.WORLD
    with env.init() as ctx:
        assert (ctx.rank, ctx.world_size, dist.group.WORLD) == (rank, world_size, group)
        env.barrier()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == world_size
    line = f"CHECKED {rank} of {world_size} {ctx.launcher}\n"
    sys.stdout.write(line)
    sys.stdout.flush()
    dist.barrier()
    return line
