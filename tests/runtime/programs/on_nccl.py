"""on_nccl.py CASE: parts of a GPU job, for pretend_nccl.py."""

import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from mlenv import env
from mlenv.values import tensor_data


def asked():
    with env.init(device=sys.argv[2]):
        print(dist.asked)


def cut_off():
    dist.all_reduce = lambda _: time.sleep(600)
    env.init()


def exchange_values(ctx):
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
    assert env.all_reduce([1, 0.5][ctx.rank], "max") == 1

    copies = [*env.all_gather(own), env.broadcast(own, 1)]
    assert [each["n"] for each in copies] == [0, 1, 1]
    for each in copies:
        assert (each["cpu"].tolist(), each["cpu"].device.type) == ([1, 1], "cpu")
        assert (each["gpu"].tolist(), each["gpu"].device) == ([1, 1], ctx.device)
    env.barrier()


def values():
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    tensor_data._is_ordinary = lambda _: True  # a real GPU's tensors are of no subclass
    with env.init() as ctx:
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError:
            pass
        else:
            raise AssertionError("the group has a CPU backend")

        exchange_values(ctx)
        with ThreadPoolExecutor() as new_thread:
            new_thread.submit(exchange_values, ctx).result(120)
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
