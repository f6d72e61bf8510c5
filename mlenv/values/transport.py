"""Plain data and tensors between the ranks of a group, on whichever device its backend takes."""

from __future__ import annotations

import hashlib
import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from mlenv.core.fields import T
from mlenv.errors import ConfigError, call_site
from mlenv.registry.getters import get_rank
from mlenv.runtime import dist, torch
from mlenv.runtime.device import backends_of
from mlenv.runtime.session import get_device, has_peers

_CALL_IDS = 2**24  # how many there are


class Tally(NamedTuple):
    is_unanimous: bool  # all ranks hold the same text
    total: int  # of their amounts


class Peers:
    """The ranks that make one call together, such as `all_reduce()`.

    Each method that communicates must be called by all of them. A group of one exchanges nothing.
    """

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
        """Return an error that names the call and the user's line."""
        # Its check is not "settings": the fault may depend on the data, so a restart may cure it.
        return ConfigError(f"{self._call} at {call_site()}: {problem}.", check="all-reduce")

    def ranks(self) -> Sequence[int]:
        """Return the global ranks, in the group's order."""
        if self.group is None:
            return [0]
        return dist.get_process_group_ranks(self.group)

    def device(self, *, prefer_own: bool = False) -> torch.device:
        """Return a device that the group's backend serves: the CPU, or else this rank's own.

        With `prefer_own`, those two are tried in the other order.
        """
        served = backends_of(self.group)
        if "cpu" in served and not prefer_own:
            return torch.device("cpu")
        own = get_device()
        if own.type in served:
            return own
        kind = "cpu" if "cpu" in served else next(iter(served))
        return torch.device(kind)  # that kind's current device

    def tally(self, text: str, amount: int = 0) -> Tally:
        """Tell whether all ranks hold the same `text`, and add up their `amount`.

        Every call begins with this. It has one size for any value and any world, and it shows
        whether all ranks are in the same call, before a length is taken on trust.
        """
        if self.size == 1:
            return Tally(True, amount)

        # Only two words, since gloo aborts the process if a peer's message is longer than
        # expected. So the second holds both the amount and, in its low bits, an id of the call.
        hashed = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=5)
        digest = int.from_bytes(hashed.digest(), "little")  # millions of these fit in 64 bits
        call_id = zlib.crc32(self._call.encode()) % _CALL_IDS
        words = torch.tensor([digest, amount * _CALL_IDS + call_id], device=self.device())
        sum_of_digests, amounts_and_ids = self.reduce(words, "sum").tolist()
        total, remainder = divmod(amounts_and_ids - call_id * self.size, _CALL_IDS)
        if remainder and "fake" in backends_of(self.group).values():
            raise self.error(
                "the group's backend is torch's fake one, which exchanges nothing, so the other "
                "ranks' values cannot be known. Leave the call out of a dry run"
            )
        if remainder:
            raise self.error(
                f"the ranks are in different collectives: rank {get_rank()} is here, and another "
                "is not. Make every rank run the same collectives in the same order; a rank that "
                "skips backward() leaves out those of DDP or FSDP"
            )
        return Tally(sum_of_digests == digest * self.size, total)

    def reduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        """Combine `tensor` in place: by `min`, by `max`, or else as a sum."""
        if self.size > 1 and tensor.numel():
            how = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
            dist.all_reduce(tensor, how, group=self.group)
        return tensor

    def gather(self, data: T) -> dict[int, T]:
        """Return every rank's data, by global rank. Pickling it must not be able to fail."""
        if self.size == 1:
            return {get_rank(): data}

        # Torch's object collectives would copy the data several times more.
        file = _pickled(data)
        length = int(self.reduce(self._length_of(file), "max"))
        file.write(bytes(length - file.tell()))  # unpickling stops before these
        received = [self._room_for(length) for _ in range(self.size)]
        dist.all_gather(received, self._bytes_of(file), group=self.group)
        own_rank = get_rank()
        return {
            rank: data if rank == own_rank else _unpickled(each)
            for rank, each in zip(self.ranks(), received, strict=True)
        }

    def broadcast(self, data: T | None, source: int) -> T:
        """Return the data of `source`, on the terms of `gather()`. The others pass None."""
        if self.size == 1:
            return cast(T, data)

        file = _pickled(data)
        length = self._length_of(file)
        dist.broadcast(length, source, group=self.group)
        if source == get_rank():
            dist.broadcast(self._bytes_of(file), source, group=self.group)
            return cast(T, data)
        received = self._room_for(int(length))
        dist.broadcast(received, source, group=self.group)
        return cast(T, _unpickled(received))

    def _length_of(self, file: io.BytesIO) -> torch.Tensor:
        return torch.tensor([file.tell()], device=self.device())

    def _bytes_of(self, file: io.BytesIO) -> torch.Tensor:
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(self.device())

    def _room_for(self, length: int) -> torch.Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.device())

    def raise_if_any(self, problem: str) -> None:
        """Raise on every rank if any has a problem: that of the first. The others pass ""."""
        if self.tally("", 1 if problem else 0).total:
            problems = [each for each in self.gather(problem).values() if each]
            raise self.error(problems[0])


def _pickled(data: object) -> io.BytesIO:
    file = io.BytesIO()
    pickle.dump(data, file, pickle.HIGHEST_PROTOCOL)
    return file


def _unpickled(received: torch.Tensor) -> Any:
    return pickle.loads(received.cpu().numpy().data)
