"""All of torch's private names that mlenv uses. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from mlenv.runtime import dist, torch

_NEWER_NCCL = ("nccl2", "nccl-lazy")  # from 2.15 these implement "nccl", each with its own recorder


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def default_store() -> dist.Store:
    """Return the default group's store, or raise `ValueError` if there is no such group."""
    try:
        return dist.distributed_c10d._get_default_store()
    except KeyError:  # another thread is destroying it
        raise ValueError("The default group has gone.") from None


def store_of(group: dist.ProcessGroup) -> dist.Store | None:
    """Return the store in which a group has met, or None if torch does not list the group."""
    _, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
    return store


def forget_failed_groups() -> None:
    """Reset the count that torch names groups by. A failure raises it too, and peers must agree."""
    if not all_groups():
        dist.distributed_c10d._world.group_count = 0


def collective_counts() -> list[int] | None:
    """Return how many collectives each group has begun here. None if a backend keeps no count."""
    try:
        return [
            group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
            for group in all_groups()
            for device in group._device_types
        ] or None
    except (AttributeError, RuntimeError):
        return None


def abort_groups() -> None:
    """NCCL's communicators must be aborted as one batch, or they can wait for each other."""
    try:
        dist.distributed_c10d._abort_process_group()
    except (AttributeError, RuntimeError):  # before torch 2.6, destroying aborts
        dist.destroy_process_group()


def shortest_fatal_timeout(device: torch.device) -> float:
    """Return the seconds after which some backend ends the process over a collective on `device`.

    Gloo only raises an error, so it does not count.
    """
    seconds = math.inf
    for group in all_groups():
        with contextlib.suppress(AttributeError, RuntimeError):
            backend: Any = group._get_backend(device)
            if backend.name() != "gloo":
                seconds = min(seconds, backend.options._timeout.total_seconds())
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
    """Return the latest ones, oldest first. This holds the GIL for 50 µs an entry.

    Stack traces are never asked for: that would import torch's compiler from our thread.
    """
    try:
        dumps = _dumps(with_collectives=True)
        found = [each for name, dump in dumps for each in _collectives_in(name, dump)]
    except Exception:
        return []
    recent = [each for each in found if each.began >= since]
    return sorted(recent, key=lambda each: (each.began, each.number))


def recorders_counts() -> dict[str, bytes]:
    """Return, by backend, what changes whenever a recorded operation begins or ends. Quick."""
    try:
        return dict(_dumps(with_collectives=False))
    except Exception:
        return {}


def is_gpu_behind() -> bool:
    """Tell from those counts whether a GPU has yet to finish an operation.

    Gloo's would not tell, since it finishes them in any order.
    """
    with contextlib.suppress(ValueError, LookupError):
        for backend, dump in recorders_counts().items():
            groups = json.loads(dump).get("pg_status", {}) if backend != "gloo" else {}
            for group in groups.values():
                if group["last_enqueued_collective"] != group["last_completed_collective"]:
                    return True
    return False


def _dumps(*, with_collectives: bool) -> Iterator[tuple[str, bytes]]:
    """Yield each recorder's backend and content."""
    library: Any = torch._C._distributed_c10d
    only_active = False
    if hasattr(library, "_dump_fr_trace_json"):
        yield "gloo", library._dump_fr_trace_json(with_collectives, only_active)
    if torch.__version__ >= "2.15.dev0":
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
