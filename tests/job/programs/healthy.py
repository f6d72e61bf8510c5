"""healthy.py PHASE...: things that are no stall, each for longer than the limit.

With --seeds it runs a job for each, of two phases that the seed chooses.
"""

import argparse
import ctypes
import os
import random
import signal
import tempfile
import threading
import time
from os import wait

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from mlenv import env

LIMIT = float(os.environ["MLENV_STALL_LIMIT"])
LONG = LIMIT + 0.6


def for_long(step):
    end = time.monotonic() + LONG
    while env.all_reduce(time.monotonic() < end, "max"):
        step()


def train(model):
    for_long(lambda: model(torch.ones(4, 8)).sum().backward())


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def ddp():
    train(DistributedDataParallel(network()))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(network(), mesh=init_device_mesh("cpu", (env.get_world_size(),))))


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    mesh = init_device_mesh("cpu", (env.get_world_size(),))
    train(parallel.parallelize_module(network(), mesh, plan))


def pipeline():
    from torch.distributed import pipelining

    rank, size = env.get_rank(), env.get_world_size()
    stage = pipelining.PipelineStage(network(), rank, size, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    data = torch.ones(4, 8)
    for_long(lambda: schedule.step(*[data][rank:], target=data if rank == size - 1 else None))


def async_save():
    import torch.distributed.checkpoint as dcp

    class SlowWriter(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            time.sleep(LONG * env.is_master())
            return super().write_data(*arguments)

    with tempfile.TemporaryDirectory() as own:
        writer, group = SlowWriter(env.broadcast(own)), dist.new_group()
        saving = dcp.async_save(network().state_dict(), storage_writer=writer, process_group=group)
        for_long(lambda: time.sleep(0.05))
        saving.result()
        env.barrier()


def early_all_reduce():
    if env.is_master():
        work = dist.all_reduce(torch.ones(1), async_op=True)
    time.sleep(LONG)
    (work if env.is_master() else dist.all_reduce(torch.ones(1), async_op=True)).wait()


def control_thread():
    side = dist.new_group()

    def control():
        time.sleep(LONG * env.is_master())
        dist.barrier(side)

    (thread := threading.Thread(target=control)).start()
    thread.join()


def one_call():
    """The others are at the same instruction whenever the watch looks."""
    for _ in range(int(LONG / 0.2)):
        time.sleep(0.2 * env.is_master())
        dist.all_reduce(torch.ones(1), async_op=True).wait()


def other_waits():
    options = argparse.Namespace(wait=LONG)
    if env.is_master():
        time.sleep(options.wait)
    else:
        os.fork() or (time.sleep(LONG), os._exit(0))
        os.wait()


def local_future():
    """Methods named `wait`, on which no rank depends."""
    future = torch.futures.Future()
    threading.Timer(LONG, future.set_result, [None]).start()
    future.wait() if env.is_master() else torch.futures.wait_all([future])


def imported_wait():
    if os.fork() == 0:
        time.sleep(LONG)
        os._exit(0)
    wait()


def evaluation(local=False):
    with env.master_first(local):
        time.sleep(LONG * env.is_master())


def local_evaluation():
    evaluation(local=True)


def evaluation_with_the_gil():
    with env.master_first():
        ctypes.PyDLL(None).usleep(int(1e6 * LONG * env.is_master()))


def suspension():
    """All are stopped while the others wait for rank 0."""
    pids = env.all_gather(os.getpid())
    if env.is_master():
        time.sleep(0.6)
        if (child := os.fork()) == 0:
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in pids:
                    os.kill(pid, number)
                time.sleep(LONG * (number == signal.SIGSTOP))
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.3)
    dist.all_reduce(torch.ones(1))


PARALLEL = [ddp, fsdp, tensor_parallel, pipeline]
OTHERS = [async_save, early_all_reduce, control_thread, one_call, other_waits, suspension]
OTHERS += [local_future, imported_wait, evaluation, local_evaluation, evaluation_with_the_gil]

parser = argparse.ArgumentParser()
parser.add_argument("phases", nargs="*")
parser.add_argument("--seeds", type=int, nargs="*", default=[])
chosen = parser.parse_args()


def run(phases):
    with env.init(timeout=float(os.environ.get("TIMEOUT", 0)) or None):
        for phase in phases:
            phase()
        env.print_master("passed")


def main():
    if chosen.phases:
        run([globals()[name] for name in chosen.phases])
    for rng in map(random.Random, chosen.seeds):
        run(rng.sample([rng.choice(PARALLEL), rng.choice(OTHERS)], 2))


if os.environ.get("IN_THREAD"):
    (thread := threading.Thread(target=main)).start()
    thread.join()
else:
    main()
