"""The probe, on a torch without libuv."""

import runpy
import sys

import torch.distributed as dist

real_init = dist.TCPStore.__init__


def init(store, *arguments, use_libuv=True, **options):  # stands in for a torch built without it
    if use_libuv:
        raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
    real_init(store, *arguments, use_libuv=False, **options)


dist.TCPStore.__init__ = init
runpy.run_path(sys.argv[1])
