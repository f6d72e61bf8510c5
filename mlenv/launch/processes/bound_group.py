"""Keeps a forked script's default group alive, as DDP's import of torch's compiler would have.

The problem: that import binds the group to default arguments, and scripts depend on this without
knowing. A preloaded compiler has bound none. The group then goes with a DDP model that outlives
`destroy_process_group()`, whose destructor holds the GIL. It waits for gloo's thread, which needs
the GIL, and the rank hangs after its last line.

The solution: hold the group when the first DDP model is made, of which a hook of torch's tells.
"""

from __future__ import annotations

import sys

from mlenv.launch.processes.preloading import COMPILER
from mlenv.registry.torch_bridge import Group, default_group
from mlenv.runtime import torch

_held: list[Group | None] = []


def hold_for_ddp() -> None:
    if COMPILER in sys.modules:
        torch.nn.modules.module.register_module_module_registration_hook(_hold)


def _hold(module: object, name: str, submodule: object) -> None:
    if not _held and isinstance(module, torch.nn.parallel.DistributedDataParallel):
        _held.append(default_group())
