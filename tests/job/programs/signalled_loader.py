"""signalled_loader.py SIGNAL METHOD: takes batches until a stop, and a hundred more after it.

It says "ready" while the workers are still starting, and again when they work.
"""

import multiprocessing
import signal
import sys
import time

from mlenv import env

env.stop_on(signal.Signals[sys.argv[1]])

import torch  # noqa: E402


def sleep(started):
    started.set()
    time.sleep(600)


if __name__ == "__main__":
    method = sys.argv[2]
    loader = torch.utils.data.DataLoader(
        range(10**6), num_workers=1, multiprocessing_context=method
    )
    batches = iter(loader)
    print("ready", flush=True)
    next(batches)
    print("ready", flush=True)
    sys.stdin.readline()
    assert env.should_stop()
    print(env.get_stop_reason(), len([next(batches) for _ in range(100)]))
    # At exit, multiprocessing ends this one and the worker by SIGTERM, and waits for both.
    context = multiprocessing.get_context(method)
    started = context.Event()
    context.Process(target=sleep, args=(started,), daemon=True).start()
    assert started.wait(100)
