"""Calls `run_distributed_test()` after each kind of work that may leave a fork stuck.

The argument is the compiler's backend. `inductor` needs a C++ compiler, and half a minute.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from mlenv import env
from mlenv.testing import run_distributed_test

torch.set_num_threads(2)
pool = ThreadPoolExecutor(1)  # which stays, as that of the compiler does
compiled = torch.compile(lambda x: (x.sin() + 1).sum(), backend=sys.argv[1])


def multiply():
    assert (torch.ones(600, 600) @ torch.ones(600, 600)).exp().isinf().all()


def with_more_threads():
    torch.set_num_threads(2)
    multiply()


def in_threads():
    pool.submit(multiply).result()


def backward():
    torch.nn.Linear(300, 300)(torch.ones(300, 300)).sum().backward()


def compile_and_run():
    assert compiled(torch.zeros(1_000_000)) == 1_000_000


def communicate():
    with env.init("gloo"):
        dist.all_reduce(torch.ones(1))


def on_rank(work):
    work()
    return os.patched, env.all_reduce(1)


os.patched = "only a fork has this"
threading.Thread(target=threading.Event().wait, daemon=True).start()
for work in (multiply, with_more_threads, in_threads, backward, compile_and_run, communicate):
    work()
    results = run_distributed_test(on_rank, func_args=[work], time_limit=100)
    assert results == [(os.patched, 2)] * 2, work
