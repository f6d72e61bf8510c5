"""plain.py CASE [ARGUMENT]: a script that knows nothing of mlenv, unless the case says so."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
IS_FIRST_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
LONG = float(os.environ.get("LONG", 1))  # so that the watch has begun, and its limits would pass
KEPT = []  # before torch 2.10, destroying a group can deadlock while gloo frees its last tensor


def read_shard(*_):
    time.sleep(600)  # asleep


def meet():
    total = torch.ones(1)
    dist.all_reduce(total)
    total.item()


def meet_for(seconds):
    end = time.monotonic() + seconds
    is_time_left = torch.ones(1)
    KEPT.append(is_time_left)
    while is_time_left:
        time.sleep(0.05)
        is_time_left.fill_(time.monotonic() < end)
        dist.all_reduce(is_time_left, dist.ReduceOp.MAX)


def hang_last_rank():
    if RANK == SIZE - 1 and IS_FIRST_ATTEMPT:
        read_shard()
    meet()


def report(*words):
    if RANK == 0:
        print(*words)


def train():
    torch.manual_seed(RANK)
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    for _ in range(5):
        model(torch.randn(4, 8)).square().mean().backward()
    meet_for(LONG)
    report(model.module.weight.grad.sum().item(), "with threads:", threading.active_count())
    time.sleep(0.5)  # the model frees the group, which can deadlock while gloo frees a tensor
    dist.destroy_process_group()


def one_hangs():
    dist.init_process_group("gloo")
    meet()
    hang_last_rank()
    report("done")


def hangs_before_a_group():
    """The others then wait in the store, and hold its client."""
    dist.init_process_group("gloo")
    if RANK == SIZE - 1:
        read_shard()
    dist.new_group()


def all_hang():
    dist.init_process_group("gloo")
    meet()
    if IS_FIRST_ATTEMPT and RANK == 2:
        read_shard()
    if IS_FIRST_ATTEMPT:
        options = {"collate_fn": read_shard, "multiprocessing_context": "fork"}
        next(iter(torch.utils.data.DataLoader([0], num_workers=1, **options)))  # the loader
    meet()
    report("done")


def some_are_idle():
    """Rank 0 has nothing to do for long, while the others work in a group of their own."""
    dist.init_process_group("gloo")
    workers = dist.new_group(range(1, SIZE))
    for _ in range(int(LONG / 0.1) if RANK else 0):
        dist.barrier(workers)
        time.sleep(0.1)
    meet()
    report("done")


def only_sends():
    dist.init_process_group("gloo")
    for _ in range(int(LONG / 0.3)):
        if RANK == 0:
            time.sleep(0.3)
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
    meet()
    report("done")


def second_group(port):
    """Rank 0 serves both stores on one port, so nobody may have kept the first."""
    for is_second in (False, True):
        store = dist.TCPStore("127.0.0.1", int(port), SIZE, RANK == 0, use_libuv=True)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
        del store
        meet_for(LONG)
        if is_second:
            hang_last_rank()
        dist.destroy_process_group()
        Path(f"destroyed-{RANK}").touch()
        while len(list(Path().glob("destroyed-*"))) < SIZE:
            time.sleep(0.01)


def second_group_in_one_store():
    """The second group finds the first one's keys, but for gloo's own, which it could not use."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    meet_for(LONG)
    dist.destroy_process_group()
    dist.distributed_c10d._world.group_count = 100  # which names gloo's keys
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    hang_last_rank()


def through_a_file():
    url = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=url, rank=RANK, world_size=SIZE)
    hang_last_rank()


def forks():
    """The first child leaves through Python's exit. The second could not destroy gloo's copy."""
    for has_group in (False, True):
        if has_group:
            dist.init_process_group("gloo")
            meet_for(LONG)
        child = os.fork()
        if child == 0:
            leave = os._exit if has_group else sys.exit
            leave(0)
        assert os.waitpid(child, 0)[1] == 0
    hang_last_rank()


def has_no_group():
    """Either step would never end if the script had a thread that it does not know of."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    os.kill(os.getpid(), signal.SIGUSR2)
    time.sleep(LONG)
    signal.sigwait([signal.SIGUSR2])
    for thread in threading.enumerate()[1:]:
        thread.join()
    report("done")


def crashes():
    dist.init_process_group("gloo")
    meet_for(LONG)
    if RANK == SIZE - 1:
        raise KeyError("no such shard")
    meet()


def adopts(ranks):
    """These ranks call init() on the script's group, and the others have no mlenv."""
    dist.init_process_group("gloo")
    if str(RANK) in ranks:
        from mlenv import env

        env.init(stall_limit=float(os.environ["LIMIT"]))
    meet_for(LONG)
    if os.environ.get("HANGS"):
        hang_last_rank()


def adopts_for_a_block():
    """The block's limit would end what follows it, and what it calls `master_first()` for."""
    from mlenv import env

    dist.init_process_group("gloo")
    with env.init(stall_limit=LONG / 2), env.master_first():
        time.sleep(0 if RANK else LONG)
    time.sleep(0 if RANK else LONG)
    meet()
    report("after the block")
    hang_last_rank()


globals()[sys.argv[1]](*sys.argv[2:])
