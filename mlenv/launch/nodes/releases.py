"""Refusing a node of another release of mlenv, whose log this one might misread.

Every later release must keep the two keys that are written here.
"""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

from mlenv.core import RELEASE
from mlenv.errors import ConfigError

if TYPE_CHECKING:
    import torch.distributed as dist


def check_own_release(keys: dist.Store) -> None:
    """Raise if the job's first node has another release, and let the waiting nodes know."""
    own = f"{RELEASE} on {socket.gethostname()}"
    first = keys.compare_set("release", "", own).decode()
    if first.split()[0] != RELEASE:
        keys.set("other-release", own)
        raise _mismatch(first)


def check_newcomers(keys: dist.Store) -> None:
    """Raise if a node of another release has come, for which this one would wait in vain."""
    if keys.check(["other-release"]):
        raise _mismatch(keys.get("other-release").decode())


def _mismatch(other: str) -> ConfigError:
    return ConfigError(
        f"the nodes differ in their release of mlenv: {RELEASE} on {socket.gethostname()}, and "
        f"{other}. Install the same on all of them."
    )
