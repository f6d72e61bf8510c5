"""Keeps the order in which Python's exit empties the preloaded modules.

The problem: the exit goes through `sys.modules` from last to first. A module stands there after
those that it has imported, so its destructors can still use them. Hiding and revealing modules
mixes that order up, and the compiler's caches would then meet an emptied `torch.storage`.

What does not work: revealing them in their order. They come back in groups, and torch and its
compiler import each other's modules in turn.

The solution: the order matters only at the exit, so an exit handler puts it right.
"""

from __future__ import annotations

import atexit
import sys


def restore_at_exit(names: list[str]) -> None:
    """Have these modules in this order at the exit. Other modules keep their places."""
    atexit.register(_restore, names)


def _restore(names: list[str]) -> None:
    present = [name for name in names if name in sys.modules]
    to_sort = set(present)
    in_order = iter(present)
    for place in list(sys.modules):
        name = next(in_order) if place in to_sort else place
        if name in sys.modules:  # a daemon thread may still be importing
            sys.modules[name] = sys.modules.pop(name)  # which moves it to the end
