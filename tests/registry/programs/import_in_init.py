"""Lets `init()` import torch, and prints what torch has made of `.env`."""

import os
import sys

from mlenv import env
from mlenv.registry.read_on_import import has_been_read

read, missed = set(), set()
getitem = type(os.environ).__getitem__


def noting(environ, name):
    is_importing = any(
        getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)
        for module in ("torch", "torch._dynamo")
    )
    if is_importing and environ is os.environ and name.startswith(("TORCH_", "NCCL_", "GLOO_")):
        (read if has_been_read(name) else missed).add(name)
    return getitem(environ, name)


type(os.environ).__getitem__ = noting
for _ in range(2):
    env.init()
    env.shutdown()
dist = sys.modules["torch.distributed"]
__import__("torch._dynamo")
print(dist.get_debug_level().name, "TORCH_LOGS" in read, sorted(missed))
