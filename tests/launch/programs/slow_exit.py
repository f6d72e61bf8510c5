import atexit
import sys
import time

from mlenv import env

with env.init() as ctx:
    if ctx.rank == 1:
        atexit.register(time.sleep, 4)
        exec(sys.argv[1])
    env.barrier()
