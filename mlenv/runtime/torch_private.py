"""All of torch's private names that mlenv uses. Each function works without them."""

from __future__ import annotations

import json
import math
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DUMPERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


def _world() -> object:
    return getattr(dist.distributed_c10d, "_world", None)


def all_groups() -> list[dist.ProcessGroup]:
    """Return the groups. Without torch's record of them, that is only the default one."""
    groups = list(getattr(_world(), "pg_map", None) or [dist.group.WORLD])
    return [group for group in groups if group is not None]


def forget_failed_groups() -> None:
    """Torch names a group by a count that a failure raises too, and peers must agree on it."""
    if hasattr(world := _world(), "group_count") and not all_groups():
        world.group_count = 0


def abort_groups() -> None:
    """NCCL's communicators must be aborted as one batch, or they can wait for each other."""
    try:
        dist.distributed_c10d._abort_process_group()
    except (AttributeError, RuntimeError):  # before torch 2.6, destroying aborts
        dist.destroy_process_group()


def shortest_timeout(device: torch.device) -> float:
    """Return the seconds after which some group's backend gives up a collective on `device`."""
    seconds = math.inf
    for group in all_groups():
        try:
            seconds = min(seconds, group._get_backend(device).options._timeout.total_seconds())
        except (AttributeError, RuntimeError):
            continue
    return seconds


def awaited_worker(frame: FrameType) -> int | None:
    """Return the pid of the worker whose batch is due, from a frame of a DataLoader's iterator."""
    try:
        batches = frame.f_locals["self"]
        return int(batches._workers[batches._task_info[batches._rcvd_idx][0]].pid)
    except (AttributeError, LookupError, TypeError):
        return None


class Collective(NamedTuple):
    """An entry of the flight recorder."""

    backend: str  # gloo and NCCL count apart, also as the halves of one group
    group: str
    description: str
    number: int  # the same on all the group's ranks
    name: str
    shape: str
    thread: str  # the id of the one that began it, if torch tells
    began: float  # Unix time
    is_finished: bool


def recorded_collectives(since: float) -> list[Collective]:
    """Return the latest ones, oldest first. This holds the GIL for about 50 ms.

    Sends and receives are left out, since NCCL's batches of them never count as finished. Stack
    traces are never asked for: that would import torch's compiler from our thread.
    """
    library = getattr(torch._C, "_distributed_c10d", None)
    try:
        found = [
            Collective(
                backend,
                entry["process_group"][0],
                entry["process_group"][1],
                entry["collective_seq_id"],
                entry["profiling_name"].partition(":")[2].strip("_"),
                ", ".join(map("{} {}".format, entry["input_dtypes"], entry["input_sizes"])),
                str(entry.get("thread_id", "")),
                entry["time_created_ns"] / 1e9,
                entry["retired"] or entry["state"] == "completed",
            )
            for backend, name in _DUMPERS.items()
            if hasattr(library, name)
            for entry in json.loads(getattr(library, name)(True, False)).get("entries", ())
            if not entry.get("is_p2p") and not entry["profiling_name"].endswith(":coalesced")
        ]
    except Exception:
        return []
    return sorted((each for each in found if each.began >= since), key=lambda each: each.began)
