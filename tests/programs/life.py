"""life.py CASE: one part of a job's life, on whichever device the rank has."""

import contextlib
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
    """NCCL's recorder never takes these for finished. Then a kernel outlasts the stall limit."""
    peer = 1 - env.get_rank()
    operations = [dist.P2POp(dist.isend, one(), peer), dist.P2POp(dist.irecv, one(), peer)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    if env.get_device().type == "cpu":
        return time.sleep(5)
    with dist._coalescing_manager(device=env.get_device()):
        dist.broadcast(one(), 0)
        dist.broadcast(one(), 1)
    torch.cuda.synchronize()
    began = time.monotonic()
    torch.cuda._sleep(15 * 10**9)  # cycles
    if one().isnan().any():
        raise AssertionError
    assert time.monotonic() - began > 5, "the kernel was too short to test anything"


def impatient_init():
    from mlenv.runtime import teardown

    teardown.TIME_TO_LEAVE = 3
    return env.init(timeout=600)


def leaving():
    """Rank 0 gives up outside a `with`, with a collective pending. Rank 1 waits in another."""
    impatient_init()
    other_group = dist.new_group()
    dist.all_reduce(one(), group=other_group)
    if env.get_rank() == 0:
        dist.all_reduce(one(), async_op=True)
        sys.exit(1)
    dist.all_reduce(total := one(), group=other_group)
    total.tolist()


def saving():
    """Rank 1 is at its end, with a collective pending, while rank 0 still saves."""
    context = impatient_init()
    with context if sys.argv[2] == "with" else contextlib.nullcontext():
        if env.is_master():
            time.sleep(6)
        work = dist.all_reduce(total := one(), async_op=True)
        if env.is_master():
            work.wait()
            assert total.tolist() == [2, 2]
    print("ok")


def holding_a_graph():
    """On the CPU, a destruction that sleeps stands in for the graph."""
    with impatient_init() as context:
        if context.device.type == "cpu":
            dist.destroy_process_group = lambda: time.sleep(600)
            return
        graph, tensor = torch.cuda.CUDAGraph(), one()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
        graph.replay()
        torch.cuda.synchronize()


def unfinished_kernel():
    """A collective that the GPU has not reached when the block ends must still give its sum."""
    with env.init() as context:
        total = one()
        if context.device.type == "cuda":
            torch.cuda._sleep(2 * 10**9)
        dist.all_reduce(total)
    assert total.tolist() == [2, 2]
    print("ok")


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
