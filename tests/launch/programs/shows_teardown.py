"""Prints the order in which Python's exit empties some of torch's modules."""

import os
import sys

import torch._dynamo  # noqa: F401


class Witness:
    def __init__(self, name):
        self.line = f"{name}\n".encode()
        self.write = os.write

    def __del__(self):
        self.write(1, self.line)


NAMES = [
    "numpy",
    "torch",
    "torch.storage",
    "torch.nn",
    "torch.multiprocessing.reductions",
    "torch.fx.experimental.symbolic_shapes",
    "torch._inductor.config",
    "torch._dynamo.guards",
    "torch._dynamo",
]
sys.kept = [sys.modules[name] for name in NAMES]  # or the collector would take some of them first
for name in NAMES:
    vars(sys.modules[name])["witness"] = Witness(name)
