"""Passes the roll call, and stops where gloo would connect; with an argument, it sleeps."""

import os
import signal
import sys
import time

import torch.distributed as dist

from mlenv import env

sys.argv[1:] and print(flush=True)
real = dist.init_process_group


def stuck(*arguments, **options):
    print("stuck", flush=True)
    time.sleep(600) if sys.argv[1:] else os.kill(os.getpid(), signal.SIGSTOP)
    real(*arguments, **options)


dist.init_process_group = stuck
env.init()
