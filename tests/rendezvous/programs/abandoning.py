"""Gives up a call whose thread is blocked, runs a profiler, and then lets the thread go on."""

import cProfile
import threading

import torch.distributed as dist

from mlenv.rendezvous.group_call import GroupCall

peer = threading.Lock()
peer.acquire()


def make_group():
    peer.acquire()  # native, as gloo's wait for a peer is
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def work():
    return sum(range(10))


call = GroupCall(make_group, disconnect=lambda: None)
call.abandon()
cProfile.Profile().runcall(work)
peer.release()
call.task.thread.join(30)
assert not call.task.thread.is_alive()
print("a group" if dist.is_initialized() else "no group")
