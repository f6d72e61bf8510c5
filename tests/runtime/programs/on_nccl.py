"""on_nccl.py CASE: parts of a GPU job, for pretend_nccl.py."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

from mlenv import env


def asked():
    with env.init(device=sys.argv[2]):
        print(dist.asked)


def cut_off():
    dist.all_reduce = lambda _: time.sleep(600)
    env.init()


def values():
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    with env.init() as ctx:
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError:
            pass
        else:
            raise AssertionError("the group has a CPU backend")

        own = {
            "n": ctx.rank,
            "x": 0.5,
            "cpu": torch.ones(2),
            "gpu": torch.ones(2, device=ctx.device),
        }
        total = env.all_reduce(own)
        assert (total["n"], total["x"]) == (1, 1.0)
        assert (total["cpu"].tolist(), total["cpu"].device.type) == ([2, 2], "cpu")
        assert (total["gpu"].tolist(), total["gpu"].device) == ([2, 2], ctx.device)
        assert env.all_gather(f"rank {ctx.rank}") == ["rank 0", "rank 1"]
        assert env.broadcast({"from": ctx.rank}, 1) == {"from": 1}
        with env.master_first():
            pass

        for step in itertools.count():
            if (step, ctx.rank) == (3, 1):
                env.request_stop("enough")
            env.barrier()
            if env.should_stop(step):
                break
        assert env.all_gather(step) == [step, step]
        assert env.requeue() is False
        print(env.get_stop_reason())


globals()[sys.argv[1].replace("-", "_")]()
