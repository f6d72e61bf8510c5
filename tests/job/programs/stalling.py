"""stalling.py WAIT FAULT CULPRIT: one rank does FAULT, and the others WAIT for it."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mlenv import env


def read_shard(*_):
    time.sleep(600)  # asleep


def one():
    return torch.ones(1, device=env.get_device())


def in_loader():
    options = {"collate_fn": read_shard, "multiprocessing_context": "fork"}
    next(iter(torch.utils.data.DataLoader([0], num_workers=1, **options)))


def raising():
    raise KeyError("no such shard")


def forked_and_killed():
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(10)
    os._exit(0)


def beside_a_thread():
    threading.Thread(target=dist.barrier, args=(side,), daemon=True).start()
    read_shard()


FAULTS = {
    "asleep": read_shard,
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "gil": lambda: ctypes.PyDLL(None).sleep(600),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "forked": forked_and_killed,
    "raised": raising,
    "barrier": dist.barrier,
    "shape": lambda: (dist.all_reduce(one()[:0]), read_shard()),
    "loader": in_loader,
    "thread": beside_a_thread,
}


def all_reduce(meet):
    meet()
    total = one()
    dist.all_reduce(total)  # the collective
    total.item()  # the result


def condition(meet):
    meet()
    dist.all_reduce(total := one())
    if total.isnan():
        raise AssertionError


def recv(meet):
    meet()
    dist.recv(one(), culprit)  # the receive


def send(meet):
    meet()
    dist.send(one(), culprit)  # the send


def irecv(meet):
    meet()
    dist.irecv(one(), culprit).wait()  # the request


def monitored_barrier(meet):
    meet()
    dist.monitored_barrier(timeout=timedelta(seconds=2))


def new_group(meet):
    meet()
    dist.new_group()  # the new group


def wrapped(meet):
    try:
        all_reduce(meet)
    except RuntimeError as error:
        raise ValueError("as a framework does") from error


def work(meet):
    meet()
    pending = dist.all_reduce(one(), async_op=True)
    pending.wait(timeout=timedelta(seconds=100 * (2 + 1)))  # the handle


def functional(meet):
    from torch.distributed import _functional_collectives as collectives

    meet()
    float(collectives.all_reduce(one(), "sum", dist.group.WORLD) + 1)  # the tensor


def ddp(meet):
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(env.get_device()))
    meet()
    model(one()).backward()  # DDP's pass
    one().item()


def fsdp(meet):
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:
        from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(env.get_device().type, (env.get_world_size(),))
    loss = fully_shard(torch.nn.Linear(1, 6), mesh=mesh)(one()).sum()
    meet()
    loss.backward()  # FSDP's pass


def graph(meet):
    total, recorded = one(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        dist.all_reduce(total)
    meet()
    recorded.replay()
    total.item()  # the replay


def master_first(meet):
    with env.master_first():  # the block
        meet()


def mesh(meet):
    """The culprit holds up its row, and that the columns."""
    from torch.distributed.device_mesh import init_device_mesh

    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    meet()
    dist.all_reduce(one(), group=grid.get_group("tp"))
    dist.all_reduce(one(), group=grid.get_group("dp"))


def chain(meet):
    """Rank 0 has nothing to do with it."""
    groups = dist.new_group([1, 2]), dist.new_group([2, 3])
    meet()
    dist.barrier(groups[env.get_rank() - 1]) if env.get_rank() else time.sleep(600)


def fill_recorder():
    if entries := int(os.environ.get("TORCH_FR_BUFFER_SIZE", 0)) * ("FILLS" in os.environ):
        own, _ = dist.new_subgroups(1)
        total = one()
        for _ in range(entries):
            own.allreduce([total]).wait()
        open(f"filled-{env.get_rank()}", "w").close()
        while not all(os.path.exists(f"filled-{rank}") for rank in range(env.get_world_size())):
            time.sleep(0.05)


def main():
    global side
    timeout = float(os.environ.get("TIMEOUT", 0)) or None
    with env.init(timeout=timeout) as ctx:
        side = dist.new_group() if fault == "thread" else None
        dist.all_reduce(one())
        fill_recorder()
        globals()[wait](FAULTS[fault] if ctx.rank == culprit else bool)


wait, fault, culprit = sys.argv[1], sys.argv[2], int(sys.argv[3])
if os.environ.get("IN_THREAD"):
    (thread := threading.Thread(target=main)).start()
    thread.join()
else:
    main()
