"""broken_thread.py PART RANK: that rank's monitor or coordinator raises. The job must go on."""

import sys
import time

from mlenv import env
from mlenv.job.stop_agreement import Agreement, Decisions

if env.get_rank() == int(sys.argv[2]):
    methods = {"monitor": (Agreement, "send_request"), "coordinator": (Decisions, "tick")}
    setattr(*methods[sys.argv[1]], lambda _: 1 / 0)
with env.init(timeout=60):
    for step in range(10):
        with env.master_first():
            time.sleep(0.02)
        assert not env.should_stop(step)
print("done")
