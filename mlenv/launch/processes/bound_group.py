"""Keeps the default group alive where a late import of torch's compiler would have.

The problem: DDP and the optimizers import the compiler, and that imports a module whose functions
default to `group=group.WORLD`. Under torchrun the script has a group by then, which those defaults
keep until the exit. Scripts depend on that without knowing. Otherwise the group goes with a DDP
model that outlives `destroy_process_group()`, and gloo's destructor runs with the GIL. It waits for
a thread that needs the GIL to free the last tensors, and the rank hangs after its last line.

What does not work: the preloaded module has run already, when there was no group.

The solution: when the script comes to import the compiler, hold the group as those defaults would.
"""

from __future__ import annotations

from collections.abc import Container

from mlenv.registry.torch_bridge import Group, default_group

_BINDS_THE_GROUP = "torch.distributed.nn.functional"

_held: list[Group | None] = []


def hold(preloaded: Container[str]) -> None:
    """Hold the present default group for good, if one of these modules would have."""
    if _BINDS_THE_GROUP in preloaded:
        _held.append(default_group())
