"""Rounds in which ranks call should_stop() at their own pace, and one asks to stop."""

import os
import random
import sys
import threading
import time

from mlenv import env

rounds, agreed, farthest, slowest = int(sys.argv[1]), 0, 0, 0
for number in range(rounds):
    with env.init(timeout=60, rendezvous_timeout=60) as ctx:
        rng, asked = random.Random(number), []
        pause = [rng.choice([0, 1e-5, 2e-4]) for _ in range(ctx.world_size)][ctx.rank]
        requester = rng.randrange(ctx.world_size)

        def ask(asked=asked):
            asked.append(time.time())
            env.request_stop("asked")

        if ctx.rank == requester:
            threading.Timer(rng.uniform(0, 0.02), ask).start()
        times = []
        while not env.should_stop():
            times.append(time.time())
            time.sleep(pause)
        assert env.should_stop()
        ends = env.all_gather((len(times), env.get_stop_reason()))
        asked_at = env.broadcast(asked, requester)[0]
        counts = env.all_gather(sum(moment < asked_at for moment in times))
        agreed += set(ends) == {(len(times), f"asked on rank {requester}")}
        farthest = max(farthest, max(counts) - min(counts))
        first_end = env.all_reduce(times[-1] if times else asked_at, "min")
        slowest = max(slowest, first_end - asked_at)
        next_port = env.broadcast(env.get_random_port())
    if "--new-ports" in sys.argv:  # so that no rank meets the last round's store
        os.environ["MASTER_PORT"] = str(next_port)
env.print_master(
    f"{agreed} of {rounds} agreed, up to {farthest} calls apart, within {slowest:.3f} s"
)
