"""Runs the example that EXAMPLE names, with things happening at chosen steps.

AT maps "RUN STEP" to `hold` (go slowly from here), or to `crash RANK` or `stall RANK`.
"""

import json
import os
import runpy
import time

from mlenv import env

events, run = json.loads(os.environ.get("AT", "{}")), env.get_restart_count()
real, pause = env.should_stop, 0


def should_stop(step):
    global pause
    event = events.get(f"{run} {step}")
    if event == "hold":
        pause = 0.5
        env.print_master(f"holding in run {run}", flush=True)
    if event == f"crash {env.get_rank()}":
        raise MemoryError("planted")
    time.sleep(600 if event == f"stall {env.get_rank()}" else pause)
    return real(step)


env.should_stop = should_stop
runpy.run_path(os.environ["EXAMPLE"], run_name="__main__")
