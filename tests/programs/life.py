"""life.py CASE: one part of a job's life, on whichever device the rank has."""

import math
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from mlenv import env


def one():
    return torch.ones(2, device=env.get_device())


def values():
    rank = env.get_rank()
    total = env.all_reduce({"n": rank, "t": one(), "cpu": torch.ones(2)})
    assert (total["n"], total["t"].tolist(), total["t"].device) == (1, [2, 2], env.get_device())
    assert math.isnan(env.all_reduce(one() * (math.nan if rank else 1), "max")[0])
    assert [each.device for each in env.all_gather(one())] == [env.get_device()] * 2
    assert env.broadcast(rank, 1) == 1
    (thread := threading.Thread(target=env.barrier)).start()
    thread.join()


def pipeline():
    """NCCL's recorder never takes these for finished."""
    peer = 1 - env.get_rank()
    for _ in range(20):
        operations = [dist.P2POp(dist.isend, one(), peer), dist.P2POp(dist.irecv, one(), peer)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        time.sleep(0.2)
        one().sum().item()


def leaving():
    """Rank 0 gives up outside a `with`, and with a collective pending."""
    from mlenv.runtime import teardown

    teardown.TIME_TO_LEAVE = 2
    env.init(timeout=600)
    time.sleep(600 * env.get_rank())
    dist.all_reduce(one(), async_op=True)
    sys.exit(1)


def spawning():
    one().sum().item()  # which starts CUDA
    assert env.spawn(lambda: (one().sum().item(), env.get_device()), 1) == [(2, env.get_device())]
    print("ok")


def preloaded():
    """Under `mlenv run`, as a wrapper would have it."""
    assert not torch.cuda.is_initialized()
    os.environ["NCCL_HOSTID"] = f"rank-{env.get_rank()}"
    with env.init():
        dist.all_reduce(total := one())
        assert total.tolist() == [2, 2]
        env.print_master("ok")


case = sys.argv[1]
if case in ("values", "pipeline"):
    with env.init(*sys.argv[2:], timeout=120):
        globals()[case]()
        print("ok")
else:
    globals()[case]()
