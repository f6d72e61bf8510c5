"""From `init()` to `shutdown()`: the device, the group, and the `Session` that owns them.

Start with `startup.py`, which has `init()`.

What can run before there is a group takes `torch` and `dist` from here, where they load on first
use. So a bad setting is reported, and `stop_on()` takes effect, before that wait. From Python
3.15, a dataclass's field with an annotation such as `torch.device` is such a use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["dist", "torch"]


class _OnFirstUse:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
else:
    torch = _OnFirstUse("torch")
    dist = _OnFirstUse("torch.distributed")
