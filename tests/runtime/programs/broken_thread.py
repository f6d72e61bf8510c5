"""broken_thread.py PART RANK: that rank's monitor or coordinator raises. The job must go on."""

import sys
import time

from mlenv import env
from mlenv.runtime.long_waits import Releases, Waiter

if env.get_rank() == int(sys.argv[2]):
    {"monitor": Waiter, "coordinator": Releases}[sys.argv[1]].tick = lambda _: 1 / 0
with env.init(timeout=60):
    for step in range(10):
        with env.master_first():
            time.sleep(0.02)
        assert not env.should_stop(step)
print("done")
