import atexit
import sys
import time

from mlenv import env

with env.init() as ctx:
    if ctx.rank == 1:
        atexit.register(time.sleep, 1)
        sys.exit(7)
    env.barrier()
