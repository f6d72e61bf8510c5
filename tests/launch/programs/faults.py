"""A job whose Nth argument says what goes wrong in its Nth attempt, as `crash@1` does for rank 1.

It uses plain torch, unless it needs the watch for stalls.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mlenv import env

number = env.get_restart_count()
rank = env.get_rank()
fault, _, culprit = "".join(sys.argv[1 + number : 2 + number]).partition("@")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def total(value):
    tensor = torch.tensor([int(value)])
    dist.all_reduce(tensor)
    return tensor.item()


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)


if fault == "warned":
    signal.signal(signal.SIGUSR1, lambda *_: os.mkdir(f"warned{rank}"))
    wait_for(f"warned{rank}")  # torch 2.4 fails if a signal comes while it connects
if fault == "slow":  # keeps the restart waiting
    signal.signal(signal.SIGTERM, lambda *_: Path("ending").touch())
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
earlier = " ".join(path.read_text() for path in Path().glob(f"pids-{number - 1}-*")).split()
assert not any(map(is_running, earlier)), "a process of the last attempt still runs"
child = subprocess.Popen(["sleep", "600"])
Path(f"pids-{number}-{rank}").write_text(f"{os.getpid()} {child.pid}")

if fault in ("stall", "freeze"):
    env.init(stall_warning=0.5, stall_limit=2)
else:
    dist.init_process_group("gloo")
print(f"round {number}: rank {rank} of {total(1)}, pid {os.getpid()}")
total(1)

if fault == "loop":
    while not total(os.path.exists("stop")):
        time.sleep(0.05)
elif str(rank) == culprit:
    if fault == "stall":
        time.sleep(600)
    if fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "late":
        wait_for("go")
    if fault == "exit":
        sys.exit(9)
    raise KeyError(fault)
elif fault == "slow":
    wait_for("go")
if fault != "late":
    total(1)
child.kill()
child.wait()
if torch.__version__ < "2.10":
    time.sleep(0.2)  # there gloo's destructor deadlocks with a thread that still frees a tensor
dist.destroy_process_group()
