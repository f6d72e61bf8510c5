"""Gives up an attempt whose thread is blocked, runs a profiler, and then lets the thread go on."""

import cProfile
import threading

import torch.distributed as dist

from mlenv.runtime.attempt import Attempt

peer = threading.Lock()
peer.acquire()


def make_group():
    peer.acquire()  # native, as gloo's wait for a peer is
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def work():
    return sum(range(10))


attempt = Attempt(make_group, disconnect=lambda: None)
attempt.abandon()
cProfile.Profile().runcall(work)
peer.release()
attempt.task.thread.join(30)
assert not attempt.task.thread.is_alive()
print("a group" if dist.is_initialized() else "no group")
