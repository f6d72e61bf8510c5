"""Samples a thread that calls and returns as fast as it can, and prints where it then waits.

It needs no torch, so it also runs on a bare free-threaded Python.
"""

import threading
import time

from mlenv.job import frames, sampler

watched = sampler.Sampler(threading.current_thread())
is_done = threading.Event()
held = threading.Lock()


def recurse(depth):
    return sum(recurse(depth - 1) for _ in range(2)) if depth else 1


def sample():
    while not is_done.is_set():
        watched.sample(time.monotonic(), is_in_long_wait=False)
        frames.users_line(watched.stack())
    time.sleep(0.5)
    while not watched.stack():
        time.sleep(0.05)
        watched.sample(time.monotonic(), is_in_long_wait=False)
    print(frames.users_line(watched.stack()))
    held.release()


held.acquire()
threading.Thread(target=sample).start()
end = time.monotonic() + 3
while time.monotonic() < end:
    recurse(8)
is_done.set()
held.acquire(timeout=60)  # the wait
