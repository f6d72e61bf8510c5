"""Rounds on the same port or on new ones, in which rank 0 is the last to shut down."""

import os
import sys
import time

from mlenv import env

sums = []
for _ in range(3):
    with env.init(timeout=60, rendezvous_timeout=60) as ctx:
        sums.append(env.all_reduce(1, "sum"))
        port = env.broadcast(env.get_random_port())
        time.sleep(0.3 if ctx.is_master else 0)
    if sys.argv[1] == "new":
        os.environ["MASTER_PORT"] = str(port)
print("sums", sums)
