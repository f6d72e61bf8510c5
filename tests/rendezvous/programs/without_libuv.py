"""The probe, on a torch without libuv."""

import runpy
import sys

import torch.distributed as dist

real = dist.TCPStore


def store(*arguments, use_libuv=True, **options):  # stands in for a torch built without it
    if use_libuv:
        raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
    return real(*arguments, use_libuv=False, **options)


dist.TCPStore = store
runpy.run_path(sys.argv[1])
