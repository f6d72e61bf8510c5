"""Bytes and tensors between the ranks of a group, on whichever device its backend takes."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from mlenv.errors import ConfigError, call_site
from mlenv.registry.getters import get_rank
from mlenv.runtime import dist, torch
from mlenv.runtime.device import backends_of
from mlenv.runtime.session import get_device, has_peers

_MARKS = 2**24  # the low bits of a word, which name the call


class Headcount(NamedTuple):
    is_unanimous: bool
    total: int


class Peers:
    """The ranks that make one call together. A group of one exchanges nothing."""

    def __init__(self, call: str, group: dist.ProcessGroup | dist.DeviceMesh | None) -> None:
        self._call = call
        self.group = self._process_group(group) if has_peers(call) else None
        self.size = 1 if self.group is None else self.group.size()

    def _process_group(
        self, group: dist.ProcessGroup | dist.DeviceMesh | None
    ) -> dist.ProcessGroup | None:
        if group is None:
            return dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            return group
        if isinstance(group, dist.DeviceMesh) and group.ndim != 1:
            name = (group.mesh_dim_names or ["dp"])[0]
            raise self.error(
                f"group is a mesh of {group.ndim} dimensions. Pass one of them, as in "
                f"mesh[{name!r}] or mesh.get_group(0), or leave group out for all ranks"
            )
        if isinstance(group, dist.DeviceMesh) and group.get_coordinate() is not None:
            return group.get_group()
        raise self.error(
            f"group={group!r} is no group that rank {get_rank()} is in. Pass a process group or "
            "a one-dimensional DeviceMesh, and call this only on its ranks"
        )

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._call} at {call_site()}: {problem}.")

    def ranks(self) -> Sequence[int]:
        """Return the global ranks, in the group's order."""
        if self.group is None:
            return [0]
        return dist.get_process_group_ranks(self.group)

    def device(self, *, prefer_own: bool = False) -> torch.device:
        """Return the CPU if the backend serves it, else this rank's device."""
        served = backends_of(self.group)
        if "cpu" in served and not prefer_own:
            return torch.device("cpu")
        if (own := get_device()).type in served:
            return own
        kind = "cpu" if "cpu" in served else next(iter(served))
        return torch.device(kind)  # that kind's current device

    def tally(self, text: str, amount: int = 0) -> Headcount:
        """Tell whether all ranks hold the same `text`, and add up their `amount`.

        Every call begins with this. It has one size for any value and any world, and it shows
        whether all ranks are in the same call, before a length is taken on trust.
        """
        if self.size == 1:
            return Headcount(True, amount)

        # Two words, since gloo aborts the process if a peer's message is longer than expected.
        hashed = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=5)
        digest = int.from_bytes(hashed.digest(), "little")  # millions of these fit in 64 bits
        mark = zlib.crc32(self._call.encode()) % _MARKS
        words = torch.tensor([digest, amount * _MARKS + mark], device=self.device())
        digests, marked = self.reduce(words, "sum").tolist()
        total, stray = divmod(marked - mark * self.size, _MARKS)
        if stray:
            raise self.error(
                f"the ranks are in different collectives: rank {get_rank()} is here, and another "
                "is not. Make every rank run the same collectives in the same order; a rank that "
                "skips backward() leaves out those of DDP or FSDP"
            )
        return Headcount(digests == digest * self.size, total)

    def reduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        """Combine `tensor` in place: by `min`, by `max`, or else as a sum."""
        if self.size > 1 and tensor.numel():
            how = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
            dist.all_reduce(tensor, how, group=self.group)
        return tensor

    def gather(self, data: bytes) -> dict[int, bytes]:
        """Return every rank's data, by global rank."""
        if self.size == 1:
            return {get_rank(): data}

        device = self.device()
        size_of_each = torch.zeros(self.size, dtype=torch.int64, device=device)
        size_of_each[dist.get_rank(self.group)] = len(data)
        sizes: list[int] = self.reduce(size_of_each, "sum").tolist()
        width = max(sizes)
        received = bytearray(self.size * width)
        slots = _as_tensor(received).to(device)
        mine = _as_tensor(bytearray(data.ljust(width))).to(device)
        dist.all_gather(list(slots.chunk(self.size)), mine, group=self.group)
        _as_tensor(received).copy_(slots)
        parts = (bytes(received[n * width : n * width + size]) for n, size in enumerate(sizes))
        return dict(zip(self.ranks(), parts, strict=True))

    def broadcast(self, data: bytes, size: int, source: int) -> bytes:
        """Return the data of `source`, whose size every rank knows. The others pass none."""
        if self.size == 1:
            return data

        received = bytearray(data or size)
        slot = _as_tensor(received).to(self.device())
        dist.broadcast(slot, source, group=self.group)
        _as_tensor(received).copy_(slot)
        return bytes(received)


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
