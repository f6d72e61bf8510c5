"""From `init()` to `shutdown()`: the group, stalls, stopping together, and values across ranks.

What can run before there is a group takes `torch` and `dist` from here, where they load on first
use. So a bad setting is reported, and `stop_on()` takes effect, before that wait.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["dist", "torch"]


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
else:
    torch, dist = _OnFirstUse("torch"), _OnFirstUse("torch.distributed")
