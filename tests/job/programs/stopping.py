"""stopping.py CASE: loops that a request ends. Each rank prints its last step and the reason."""

import itertools
import signal
import sys
import time

import torch
import torch.distributed as dist

from mlenv import env


def signal_at(step, chosen=5, rank=1):
    if (step, env.get_rank()) == (chosen, rank):
        signal.raise_signal(signal.SIGTERM)


def evaluating():
    for step in itertools.count(0, 5):
        env.barrier()
        signal_at(step)
        for _ in range(3 - env.get_rank()):
            env.should_stop(step), env.should_stop()
        if env.should_stop(step):
            return step


def laps():
    for epoch, batch in ((epoch, batch) for epoch in itertools.count() for batch in range(2)):
        env.barrier()
        signal_at((epoch, batch), (2, 1))
        if env.should_stop(batch):
            return epoch, batch


def joining():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for epoch in itertools.count():
        env.should_stop(epoch)
        with model.join():
            for _ in range(1 + env.get_rank()):
                model(torch.ones(1)).backward()
                signal_at(epoch)
                env.should_stop(epoch)
        if env.should_stop():
            return epoch


def counting():
    for step in itertools.count():
        env.barrier()
        signal_at(step)
        if any([env.should_stop() for _ in range(3 - env.get_rank())]):  # noqa: C419
            env.requeue()


def leaving():
    staying = [rank for rank in range(4) if str(rank) not in sys.argv[2]]
    group = dist.new_group(staying)
    env.barrier()
    if env.get_rank() not in staying:
        sys.exit()
    time.sleep(1)
    has_coordinator = {0, 3} & set(staying)
    if not has_coordinator and env.get_rank() != 2:
        sys.exit()
    for step in itertools.count():
        has_coordinator and dist.barrier(group)
        signal_at(step, rank=2)
        if env.should_stop(step):
            assert env.requeue() is False
            return step


def crashing():
    if env.get_rank() == 1:
        raise KeyError
    signal.raise_signal(signal.SIGTERM)  # as a launcher does after a failure
    for step in itertools.count():
        if env.should_stop(step):
            return env.requeue()


def ask(_):
    env.request_stop("bad shard")
    return 0


def asking_in_worker():
    if env.get_rank() == env.get_world_size() - 1:
        options = {"collate_fn": ask, "multiprocessing_context": sys.argv[2]}
        list(torch.utils.data.DataLoader([0], num_workers=1, **options))
    for step in itertools.count():
        env.barrier()
        if env.should_stop(step):
            return step


if __name__ == "__main__":
    env.stop_on(signal.SIGTERM)
    with env.init(timeout=60):
        print(globals()[sys.argv[1]](), env.get_stop_reason())
