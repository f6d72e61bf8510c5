"""A job that saves, stops on request and resumes. Each rank notes in `journal` what it does."""

import argparse
import json
import os
import signal
import socket
import time
from pathlib import Path

from mlenv import env

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9, help="or until the file `enough` exists")
parser.add_argument("--stop-on", default="SIGUSR1,SIGTERM")
parser.add_argument("--shard", type=float, default=0, help="the last rank's seconds at the end")
parser.add_argument("--bad-host", help="its ranks raise after a few steps of each attempt")
parser.add_argument(
    "--hung-host", help="its ranks hang there, until torch's timeout ends the others"
)
options = parser.parse_args()
env.stop_on(*(getattr(signal, name) for name in options.stop_on.split(",")))
checkpoint = Path("checkpoint")


def note(event, **facts):
    facts |= {"event": event, "attempt": env.get_restart_count(), "pid": os.getpid()}
    facts |= {"rank": env.get_rank(), "size": env.get_world_size(), "node": os.getenv("NODE")}
    with open("journal", "a") as journal:
        journal.write(json.dumps(facts) + "\n")


def save(step):
    if env.is_master():
        part = Path(f"checkpoint.{os.getpid()}")
        part.write_text(str(step))
        part.replace(checkpoint)


def train():
    step = env.broadcast(int(checkpoint.read_text()) if checkpoint.exists() else 0)
    first_step = step
    note("training", step=step)
    while step < options.steps and not env.all_reduce(int(os.path.exists("enough")), "sum"):
        if env.should_stop(step):
            return "stopped", step
        if socket.gethostname() == options.bad_host and step == first_step + 3:
            raise RuntimeError("uncorrectable ECC error")
        if socket.gethostname() == options.hung_host and step == first_step + 3:
            time.sleep(600 if env.get_restart_count() < 3 else 0)
        time.sleep(0.05)
        step += 1
        if step % 5 == 0:
            save(step)
    return "finished", step


note("started")
with env.init(timeout=7 if options.hung_host else None):
    ending, step = train()
    save(step)
    if env.get_rank() == env.get_world_size() - 1:
        time.sleep(options.shard)
    for number in (signal.SIGTERM, signal.SIGUSR1):  # so that the note is the truth
        signal.signal(number, signal.SIG_IGN)
    note(ending, step=step)
