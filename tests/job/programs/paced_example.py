"""Runs the example that EXAMPLE names, with things happening at chosen steps.

AT maps "RUN STEP" to `hold` (go slowly from here), or to `crash RANK` or `stall RANK`.
PAUSE slows every step. Files named `mark-...` show how far each rank has come.
"""

import itertools
import json
import os
import runpy
import time
from pathlib import Path

from mlenv import env

events, run = json.loads(os.environ.get("AT", "{}")), env.get_restart_count()
real, pause = env.should_stop, float(os.environ.get("PAUSE", 0))
real_stop_on, calls = env.stop_on, itertools.count(1)


def mark(name):
    if "PAUSE" in os.environ:
        Path(f"mark-{name}-{env.get_rank()}").touch()


def stop_on(*signals):
    real_stop_on(*signals)
    mark("listening")


def should_stop(step):
    global pause
    if name := {1: "stepping", 10: "far"}.get(next(calls)):
        mark(name)
    event = events.get(f"{run} {step}")
    if event == "hold":
        pause = 0.5
        env.print_master(f"holding in run {run}", flush=True)
    if event == f"crash {env.get_rank()}":
        raise MemoryError("planted")
    time.sleep(600 if event == f"stall {env.get_rank()}" else pause)
    return real(step)


env.should_stop, env.stop_on = should_stop, stop_on
runpy.run_path(os.environ["EXAMPLE"], run_name=__name__)
