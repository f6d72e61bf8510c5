"""All of torch's private names that mlenv uses. Each function works without them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# From 2.15 these implement "nccl", each with a recorder of its own.
_NEWER_NCCL = ("nccl2", "nccl-lazy") if torch.__version__ >= "2.15.dev0" else ()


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

    Stack traces are never asked for: that would import torch's compiler from our thread.
    """
    try:
        found = [each for name, dump in _dumps() for each in _collectives_in(name, dump)]
    except Exception:
        return []
    recent = [each for each in found if each.began >= since]
    return sorted(recent, key=lambda each: (each.began, each.number))


def _dumps() -> Iterator[tuple[str, bytes]]:
    """Yield each recorder's backend and content."""
    library: Any = getattr(torch._C, "_distributed_c10d", None)
    with_collectives, only_active = True, False
    if hasattr(library, "_dump_fr_trace_json"):
        yield "gloo", library._dump_fr_trace_json(with_collectives, only_active)
        for name in _NEWER_NCCL:
            yield name, library._dump_fr_trace_json(with_collectives, only_active, backend=name)
    if hasattr(library, "_dump_nccl_trace_json"):
        yield "nccl", library._dump_nccl_trace_json(with_collectives, only_active)


def _collectives_in(backend: str, dump: bytes) -> Iterator[Collective]:
    """Yield one recorder's collectives, newest first, without sends, receives and their batches.

    NCCL never marks the members of a coalesced batch as finished. But it runs a group's
    collectives in order, so one is over if a later one is. Gloo runs several at once.
    """
    groups_past_here = set()
    for entry in reversed(json.loads(dump).get("entries", [])):
        group, description = entry["process_group"]
        is_finished = entry["retired"] or entry["state"] == "completed" or group in groups_past_here
        if is_finished and backend != "gloo":
            groups_past_here.add(group)
        name = entry["profiling_name"].partition(":")[2]
        if entry.get("is_p2p") or name == "coalesced":
            continue
        yield Collective(
            backend=backend,
            group=group,
            description=description,
            number=entry["collective_seq_id"],
            name=name.strip("_"),
            shape=", ".join(map("{} {}".format, entry["input_dtypes"], entry["input_sizes"])),
            thread=str(entry.get("thread_id", "")),
            began=entry["time_created_ns"] / 1e9,
            is_finished=is_finished,
        )
