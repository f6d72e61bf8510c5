"""Refusing a node of another release of mlenv, whose log this one might misread.

Every later release must keep the two keys that are written here.
"""

from __future__ import annotations

import socket
from collections.abc import Collection
from typing import TYPE_CHECKING

from mlenv.core import RELEASE
from mlenv.errors import ConfigError
from mlenv.launch.placement import Several

if TYPE_CHECKING:
    import torch.distributed as dist


def check_own_release(keys: dist.Store) -> None:
    """Raise if the job's first node has another release, and let the waiting nodes know."""
    own = f"{RELEASE} on {socket.gethostname()}"
    first = keys.compare_set("release", "", own).decode()
    if first.split()[0] != RELEASE:
        keys.set("other-release", own)
        raise _mismatch(first)


def check_other_releases(
    store: dist.Store, keys: dist.Store, placement: Several, numbers: Collection[int | None]
) -> None:
    """Raise if a node of another release has come. Ours have these `numbers`."""
    if keys.check(["other-release"]):
        raise _mismatch(keys.get("other-release").decode())
    # Up to 0.3.1 a node did not name its release. It is known by the key that it writes first.
    if placement.is_c10d:
        if store.check([f"mlenv/waiting/{placement.run_id or 'none'}"]):
            raise _mismatch("0.3.1 or earlier on another node")
        return
    awaited = next((number for number in range(placement.max_nodes) if number not in numbers), None)
    if store.check([f"mlenv/0/seat/{awaited}"]):
        error = _mismatch(f"0.3.1 or earlier on node {awaited}")
        store.set("mlenv/closed", str(error))  # which that node prints
        raise error


def _mismatch(other: str) -> ConfigError:
    return ConfigError(
        f"the nodes differ in their release of mlenv: {RELEASE} on {socket.gethostname()}, and "
        f"{other}. Install the same on all of them."
    )
