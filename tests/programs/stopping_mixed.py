"""Uses the roll call, the links and a collective of mlenv's, and prints its release."""

import itertools
import os

import mlenv
from mlenv import env

with env.init(stall_limit=60) as ctx:
    with env.master_first():
        own = {"rank": ctx.rank}
    total = env.all_reduce(own)
    for step in itertools.count():
        if step == 3 and ctx.rank == 1:
            env.request_stop("enough")
        env.barrier()
        if env.should_stop(step):
            break
    assert len(set(env.all_gather(step))) == 1
    os.write(1, f"{mlenv.__version__} {total} {env.get_stop_reason()}\n".encode())
