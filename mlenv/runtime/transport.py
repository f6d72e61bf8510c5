"""Bytes and tensors between the ranks of a group, on whichever device its backend takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlenv.runtime.device import parse_backends
from mlenv.runtime.helpers import get_device

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


def device_for(group: ProcessGroup | None, *, prefer_own: bool = False) -> torch.device:
    import torch
    import torch.distributed as dist

    served = parse_backends(dist.get_backend_config(group))
    if "cpu" in served and not prefer_own:
        return torch.device("cpu")
    if (own := get_device()).type in served:
        return own
    kind = "cpu" if "cpu" in served else next(iter(served))
    return torch.device(kind)  # that kind's current device


def _tensor(data: bytearray) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8)


def gather_bytes(data: bytes, group: ProcessGroup | None) -> list[bytes]:
    import torch
    import torch.distributed as dist

    device, count = device_for(group), dist.get_world_size(group)
    size_of_each = torch.zeros(count, dtype=torch.int64, device=device)
    size_of_each[dist.get_rank(group)] = len(data)
    dist.all_reduce(size_of_each, group=group)
    sizes: list[int] = size_of_each.tolist()
    width = max(sizes)
    received = bytearray(count * width)
    slots = _tensor(received).to(device)
    mine = _tensor(bytearray(data.ljust(width))).to(device)
    dist.all_gather(list(slots.chunk(count)), mine, group=group)
    _tensor(received).copy_(slots)
    return [bytes(received[n * width : n * width + size]) for n, size in enumerate(sizes)]


def broadcast_bytes(data: bytes | None, source: int, group: ProcessGroup | None) -> bytes:
    import torch
    import torch.distributed as dist

    device = device_for(group)
    size = torch.tensor([len(data or b"")], device=device)
    dist.broadcast(size, source, group=group)
    received = bytearray(data or int(size.item()))
    slot = _tensor(received).to(device)
    dist.broadcast(slot, source, group=group)
    _tensor(received).copy_(slot)
    return bytes(received)
