"""healthy_plain.py PHASE... ENDING: a script without mlenv, whose phases outlast the limits.

With --seed N it chooses them by itself.
"""

import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
LONG = float(os.environ["MLENV_STALL_LIMIT"]) + 1.5
PAUSE = 0.1
# Kept, since an old gloo can deadlock if its group is destroyed while it frees a tensor.
TOKEN = torch.zeros(1)


def meet():
    dist.all_reduce(TOKEN)


def for_long(step):
    """The steps are counted, since agreeing on the time would take a collective."""
    for _ in range(int(LONG / PAUSE)):
        time.sleep(PAUSE * (RANK == 0))
        step()


def beside(work):
    """Do what may take any time in a thread, and meet the other ranks meanwhile."""
    thread = threading.Thread(target=work)
    thread.start()
    meet_while(thread.is_alive)


def meet_while(is_busy):
    is_any_busy = torch.ones(1)
    while is_any_busy:
        time.sleep(PAUSE)
        dist.all_reduce(is_any_busy.fill_(is_busy()), dist.ReduceOp.MAX)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def train(model):
    for_long(lambda: model(torch.ones(4, 8)).sum().backward())


# Ways to train


def ddp():
    train(DistributedDataParallel(network()))


def compiled():
    train(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(network(), mesh=init_device_mesh("cpu", (SIZE,))))


def pipeline():
    from torch.distributed import pipelining

    stage = pipelining.PipelineStage(network(), RANK, SIZE, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, SIZE, loss_fn=nn.functional.mse_loss)
    data = torch.ones(2 * SIZE, 8)
    inputs = [data] if RANK == 0 else []
    for_long(lambda: schedule.step(*inputs, target=data if RANK == SIZE - 1 else None))


def ring():
    """Only sends and receives, which the script waits for by itself."""

    def pass_on():
        sending = dist.isend(torch.ones(1), (RANK + 1) % SIZE)
        receiving = dist.irecv(torch.ones(1), (RANK - 1) % SIZE)
        sending.wait()
        receiving.wait()

    for_long(pass_on)


def unlisted_group():
    """Torch keeps no list of a backend that is made directly, as torchft makes its own."""
    store = dist.FileStore("unlisted", SIZE)
    backend = dist.ProcessGroupGloo(store, RANK, SIZE, timedelta(seconds=60))
    for _ in range(int(LONG / PAUSE)):
        work = backend.allreduce([torch.ones(1)])
        time.sleep(PAUSE)
        work.wait()


def in_a_thread():
    thread = threading.Thread(target=ddp)
    thread.start()
    thread.join()


# What else scripts do


def load(method):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context=method)
    assert sum(loader) == 6


def settle():
    """A fork right after a collective can hang on an old Python: see docs/tested.md."""
    time.sleep(PAUSE / 5)


def forked_workers():
    for_long(lambda: (settle(), load("fork"), meet()))


def spawned_workers():
    beside(lambda: load("spawn"))


def subprocesses():
    for_long(lambda: (settle(), subprocess.run("true", preexec_fn=os.getpid, check=True), meet()))


def pool():
    settle()
    with multiprocessing.get_context("fork").Pool(2) as workers:
        for_long(lambda: (workers.map(abs, range(4)), meet()))


def background_checkpoint():
    beside(lambda: time.sleep(LONG * (RANK == 0)))


def second_group():
    dist.destroy_process_group()
    time.sleep(LONG)
    url = Path("second").absolute().as_uri()
    dist.init_process_group("gloo", init_method=url, rank=RANK, world_size=SIZE)
    for_long(meet)


def suspension():
    """All are stopped while the others wait for rank 0."""
    pids = [0] * SIZE
    dist.all_gather_object(pids, os.getpid())
    if RANK == 0:
        time.sleep(0.6)
        ranks = " ".join(map(str, pids))
        subprocess.run(f"kill -STOP {ranks}; sleep {LONG}; kill -CONT {ranks}", shell=True)
    meet()


# Ways to end


def destroys():
    dist.destroy_process_group()


def keeps_its_group():
    time.sleep(PAUSE)  # gloo's threads can abort an exit while they still hold a tensor


def saves_afterwards():
    dist.destroy_process_group()
    time.sleep(LONG * (RANK == 0))


def leaves_one_by_one():
    time.sleep(PAUSE + RANK / SIZE)


def first_leaves_early():
    others = dist.new_group(range(1, SIZE))
    for _ in range(int(LONG / PAUSE) if RANK else 0):
        dist.barrier(others)
        time.sleep(PAUSE)


TRAINING = [ddp, compiled, fsdp, pipeline, ring, unlisted_group, in_a_thread]
if torch.__version__ < "2.8" or torch.__version__ >= "2.16.dev0":
    TRAINING.remove(unlisted_group)  # torch keeps no count of it: see torchft in docs/platforms.md
OTHERS = [forked_workers, spawned_workers, subprocesses, pool, background_checkpoint]
OTHERS += [second_group, suspension]
ENDINGS = [destroys, keeps_its_group, saves_afterwards, leaves_one_by_one, first_leaves_early]


def chosen_phases():
    if sys.argv[1] != "--seed":
        return [globals()[name] for name in sys.argv[1:]]
    rng = random.Random(sys.argv[2])
    return [*rng.sample([rng.choice(TRAINING), rng.choice(OTHERS)], 2), rng.choice(ENDINGS)]


if __name__ == "__main__":
    phases = chosen_phases()
    if compiled in phases:  # the first compilation imports much, which is no progress
        torch.compile(network(), backend="aot_eager")(torch.ones(4, 8)).sum().backward()
    dist.init_process_group("gloo")
    for phase in phases:
        meet()
        phase()
    if RANK == 0:
        print("passed")
