"""Stands in for the GPUs that CUDA_VISIBLE_DEVICES names, and prints the rank's."""

import os
import types

import torch

from mlenv import env

visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: len(visible)
torch.distributed.is_backend_available = lambda name: name == "gloo"
torch.cuda.set_device = lambda _: None
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(
    uuid="" if os.environ.get("NO_UUID") else f"GPU-{visible[index]}"
)
ctx = env.init()
os.write(1, f"{ctx.rank} {visible[ctx.device.index]}\n".encode())
