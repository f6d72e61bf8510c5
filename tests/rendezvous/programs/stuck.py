"""Passes the roll call, and stops where gloo would connect; with an argument, it sleeps."""

import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

from mlenv import env

sys.argv[1:] and print(flush=True)
real = dist.init_process_group


def stuck(*arguments, **options):
    print("stuck", flush=True)
    if sys.argv[1:]:
        time.sleep(600)
    # A master that stopped at once could keep the end of the roll call from its peer.
    deadline = time.monotonic() + 60
    while not Path("connecting").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGSTOP)
    real(*arguments, **options)


dist.init_process_group = stuck
env.init()
