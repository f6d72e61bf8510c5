"""All of torch's private names that mlenv uses. Each function works without them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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


class Collective(NamedTuple):
    counter: str  # its group's key in `counters()`
    group: str
    number: int  # the same on all the group's ranks; 0 for a send or a receive
    name: str
    shape: str
    began: float  # Unix time
    is_finished: bool


def _dumpers() -> dict[str, Callable[[bool, bool], bytes]]:
    library = getattr(torch._C, "_distributed_c10d", None)
    names = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
    return {kind: getattr(library, name) for kind, name in names.items() if hasattr(library, name)}


def why_blind(backend: str) -> str | None:
    """Return why torch cannot tell which collectives are pending, if so."""
    if backend not in _dumpers():
        return f"torch {torch.__version__} does not record the collectives of {backend}"
    for variable in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"):
        if variable in os.environ:
            return (
                f"{variable}=0 turns torch's recorder off" if os.environ[variable] == "0" else None
            )
    if torch.__version__ < "2.7":
        return "this torch records collectives only with TORCH_NCCL_TRACE_BUFFER_SIZE=2000"
    return None


def _dumps(*, with_entries: bool) -> dict[str, Any]:
    return {kind: json.loads(dump(with_entries, False)) for kind, dump in _dumpers().items()}


def counters() -> dict[str, object]:
    """Return, for each group, something that changes when a collective begins or ends. Quick."""
    try:
        dumps = _dumps(with_entries=False).items()
        return {f"{kind} {key}": n for kind, dump in dumps for key, n in dump["pg_status"].items()}
    except Exception:
        return {}


def collectives(since: float) -> list[Collective]:
    """Return the latest ones, oldest first. This holds the GIL for about 50 ms."""
    try:
        found = [
            Collective(
                f"{kind} {entry['pg_id']}",
                entry["process_group"][0],
                0 if entry.get("is_p2p") else entry["collective_seq_id"],
                entry["profiling_name"].partition(":")[2].strip("_"),
                ", ".join(map("{} {}".format, entry["input_dtypes"], entry["input_sizes"])),
                entry["time_created_ns"] / 1e9,
                entry["retired"] or entry["state"] == "completed",
            )
            for kind, dump in _dumps(with_entries=True).items()
            for entry in dump.get("entries", ())
        ]
    except Exception:
        return []
    return sorted((each for each in found if each.began >= since), key=lambda each: each.began)
