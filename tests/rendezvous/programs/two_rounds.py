"""Calls init() ROUNDS times, round N once a file `go-N-RANK` exists. Prints who took part."""

import os
import time
from pathlib import Path

from mlenv import env

for number in range(int(os.environ["ROUNDS"])):
    end = time.monotonic() + 120
    while number and not Path(f"go-{number}-{env.get_rank()}").exists() and time.monotonic() < end:
        time.sleep(0.01)
    with env.init(rendezvous_timeout=120):
        jobs = env.all_gather(os.environ["JOB"])
    print("met", *jobs, flush=True)
