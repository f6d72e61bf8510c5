"""The one use of `_world`, torch's private record of its process groups."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def _world() -> Any:
    return getattr(dist.distributed_c10d, "_world", None)


def all_groups() -> list[Any]:
    """Return the groups, newest first. Without the record, that is only the default one."""
    groups = list(getattr(_world(), "pg_map", None) or [dist.group.WORLD])
    return [group for group in reversed(groups) if group is not None]


def forget_failed_groups() -> None:
    """Torch names a group by a count that a failure raises too, and peers must agree on it."""
    if hasattr(_world(), "group_count") and not all_groups():
        _world().group_count = 0
