"""The arithmetic of `all_reduce()`, which loses no NaN and hides no overflow."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

from mlenv.core.wording import grouped
from mlenv.runtime import torch
from mlenv.values.transport import Peers

EXTREMES = ("min", "max")
_LOW_HALF = 2**32 - 1  # a mask for the bits of an int64
Path = tuple[Hashable, ...]  # the keys and indices that lead to a leaf


# Single numbers


def combine_in_python(terms: Sequence[float], op: str) -> float:
    """Combine one number of each rank. An int stays exact at any size."""
    for term in terms:
        if term != term:  # a NaN, which `min` and `max` would drop or not, depending on its rank
            return term
    if op in EXTREMES:
        return _as_widest_type(min(terms) if op == "min" else max(terms), terms)
    total = sum(terms) if op == "sum" else sum(terms) / len(terms)
    if not isinstance(total, float) or math.isfinite(total):
        return total
    # The sum may have overflowed only on its way.
    scale = _safe_scale(len(terms))
    scaled = sum(term * scale for term in terms)
    return scaled / (scale if op == "sum" else scale * len(terms))


def _as_widest_type(extreme: float, terms: Sequence[float]) -> float:
    """Return `extreme` in a type that does not depend on which rank had it."""
    if any(isinstance(term, float) for term in terms):
        return float(extreme)
    if isinstance(extreme, bool) and not all(isinstance(term, bool) for term in terms):
        return int(extreme)
    return extreme


def _safe_scale(count: int) -> float:
    """Return a factor after which `count` floats add up without overflow.

    It is a power of two, which rounds only the tiniest numbers. For their sake it is used only
    where the plain sum is not finite.
    """
    return 0.5 ** count.bit_length()


def combine_by_torch(own: Sequence[float], op: str, peers: Peers) -> list[float]:
    """Combine each of this rank's numbers with the other ranks', in one collective.

    Every rank must have numbers of the same types, whose results a float holds exactly.
    """
    flat = torch.tensor(own, dtype=torch.float64, device=peers.device())
    totals: list[float] = _reduce_floats(flat, op, peers).tolist()
    if op == "mean":
        return totals
    kinds = [int if op == "sum" and type(number) is bool else type(number) for number in own]
    return [kind(total) for kind, total in zip(kinds, totals, strict=True)]


def as_result(total: float, dtype: torch.dtype | None, own: torch.Tensor | None) -> object:
    """Return `total` as a tensor of `dtype` beside `own`, or without one as an equal number."""
    if dtype is None:
        return total
    if dtype == torch.int64 and not -(2**63) <= total < 2**63:
        raise OverflowError(f"{total} in int64")
    if dtype.is_floating_point:
        total = float(total)
    return total if own is None else own.new_tensor(total, dtype=dtype)


# Tensors with dimensions


def reduce_tensors(
    tensors: Mapping[Path, torch.Tensor], dtypes: Mapping[Path, torch.dtype], op: str, peers: Peers
) -> dict[Path, torch.Tensor]:
    """Combine the tensors at the paths of `dtypes`, into results of those types.

    They are widened first, so that half precision does not round, and all those of one wide type
    share a collective.
    """
    if not dtypes:
        return {}

    batches = grouped((_wide_type(dtype), path) for path, dtype in dtypes.items())
    first = tensors[next(iter(dtypes))]
    # Several ranks may hold theirs on different kinds of device, so where they are cannot decide.
    device = peers.device(prefer_own=True) if peers.size > 1 else first.device
    results = {}
    for wide, paths in batches.items():
        own = [tensors[path].detach() for path in paths]
        flat = torch.cat([tensor.to(device, wide).flatten() for tensor in own])
        if wide.is_floating_point:
            flat = _reduce_floats(flat, op, peers)
        else:
            is_uint64 = [torch.full([each.numel()], each.dtype == torch.uint64) for each in own]
            flat = _reduce_integers(flat, torch.cat(is_uint64).to(device), op, peers)
        parts = torch.split(flat, [tensor.numel() for tensor in own])
        for path, tensor, part in zip(paths, own, parts, strict=True):
            results[path] = part.to(tensor.device, dtypes[path]).view(tensor.shape)
    return results


def _wide_type(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        return torch.int64
    return torch.float64 if dtype == torch.float64 else torch.float32


def _reduce_floats(flat: torch.Tensor, op: str, peers: Peers) -> torch.Tensor:
    if op not in EXTREMES:
        return _add_floats(flat, peers.size if op == "mean" else 1, peers)
    # A backend may drop a NaN. So a second row marks each, with a number that beats 0 under `op`.
    mark = 1 if op == "max" else -1
    marks = torch.zeros_like(flat).masked_fill(flat.isnan(), mark)
    flat, marks = peers.reduce(torch.stack([flat, marks]), op)
    return flat.masked_fill(marks != 0, float("nan"))


def _add_floats(flat: torch.Tensor, divisor: int, peers: Peers) -> torch.Tensor:
    """Return the ranks' sum divided by `divisor`, even where the sum overflows on its way."""
    total = peers.reduce(flat.clone(), "sum").div_(divisor)
    is_finite = total.isfinite()
    if is_finite.all():  # all ranks have the same total, and so decide alike
        return total
    scale = _safe_scale(peers.size)
    scaled = peers.reduce(flat * scale, "sum")
    return torch.where(is_finite, total, scaled / (scale * divisor))


def _reduce_integers(
    flat: torch.Tensor, is_uint64: torch.Tensor, op: str, peers: Peers
) -> torch.Tensor:
    """Combine int64 elements, or raise `OverflowError`.

    Those marked in `is_uint64` were unsigned: the upper half of their range has become negative.
    """
    if op in EXTREMES:
        flip = is_uint64.long() << 63  # which restores the order
        return peers.reduce(flat ^ flip, op) ^ flip
    # The upper and the lower 32 bits are added apart, so that an overflow shows.
    high = torch.where(is_uint64, (flat >> 32) & _LOW_HALF, flat >> 32)
    high, low = peers.reduce(torch.stack([high, flat & _LOW_HALF]), op)
    high = high + (low >> 32)  # the carry
    if ((high < -(2**31)) | (high >= 2**31)).any():
        raise OverflowError("an element in int64")
    return torch.bitwise_or(high << 32, low & _LOW_HALF)
