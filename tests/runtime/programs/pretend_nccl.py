"""pretend_nccl.py LIBRARY: stands in for a GPU job, and shows what torch is asked for.

Rank 1 has imported LIBRARY. With `cut-off`, the all-reduce on the device never ends.
"""

import sys
import time

import torch.distributed as dist

from mlenv import env
from mlenv.runtime import device

choice = device.DeviceChoice("cpu", None, "nccl", "cpu:gloo,cuda:nccl", True)
device.choose = lambda *_, **__: choice
make_group, all_reduce = dist.init_process_group, dist.all_reduce


def show(backend, **arguments):
    print(backend, arguments.get("timeout"))
    make_group("gloo", **arguments)


dist.init_process_group = show
if sys.argv[1] == "cut-off":
    dist.all_reduce = lambda tensor, **how: all_reduce(tensor, **how) if how else time.sleep(600)
if env.get_rank() == 1:
    sys.modules[sys.argv[1]] = sys
env.init()
