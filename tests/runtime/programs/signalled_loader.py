"""signalled_loader.py SIGNAL: takes batches until a stop, and a hundred more after it."""

import multiprocessing
import signal
import sys
import time

import torch

from mlenv import env

env.stop_on(signal.Signals[sys.argv[1]])
batches = iter(
    torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context="fork")
)
next(batches), next(batches), print("ready", flush=True)
while not env.should_stop():
    next(batches)
print(env.get_stop_reason(), len([next(batches) for _ in range(100)]))
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
child.start()
time.sleep(0.2)
