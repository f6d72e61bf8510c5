"""The arithmetic of `all_reduce()`.

The ranks first compare a digest of their values' form. While it is the same, torch combines
everything, and a rank's work does not grow with the world. Otherwise every rank gets every rank's
description, which shows a mismatch to all, and lets Python combine the single numbers exactly.
"""

from __future__ import annotations

import copy
import functools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from mlenv.core.wording import listed, who_has
from mlenv.runtime import torch
from mlenv.values import dtensors
from mlenv.values.arithmetic import (
    EXTREMES,
    Path,
    as_result,
    combine_by_torch,
    combine_in_python,
    reduce_tensors,
)
from mlenv.values.pickling import PickledObject, unpickle_all
from mlenv.values.transport import Peers

_OPS = ("sum", "mean", "min", "max")
_EXACT_IN_A_FLOAT = 2**53


class Leaf(NamedTuple):
    number: float  # 0 for a tensor with dimensions, and for a DTensor
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a Python number


class Description(NamedTuple):
    op: str
    leaves: dict[Path, Leaf]
    has_dtensors: bool = False
    problem: str = ""


def reduce(value: object, op: str, peers: Peers) -> object:
    mine, tensors = _describe(value, op)
    form = _form(mine, peers.size)
    is_alike = peers.tally(form).is_unanimous and form != ""
    everyones = [mine] if is_alike else _exchange(mine, peers)
    if any(each.has_dtensors for each in everyones):
        named = [dtensors.Named(_name(p), t) for p, t in tensors.items() if dtensors.is_dtensor(t)]
        full = dtensors.full_values(named, peers)
        return reduce(_mapped(value, lambda _, item: full.get(id(item), item)), op, peers)

    # In one order on every rank.
    leaves = {path: [each.leaves[path] for each in everyones] for path in everyones[0].leaves}
    singles = {path: column for path, column in leaves.items() if not column[0].shape}
    dtypes = {path: _result_type(path, column, op, peers) for path, column in leaves.items()}
    try:
        if is_alike:
            totals = combine_by_torch([column[0].number for column in singles.values()], op, peers)
        else:
            totals = [
                combine_in_python([leaf.number for leaf in column], op)
                for column in singles.values()
            ]
        results: dict[Path, object] = {
            path: as_result(total, dtypes[path], tensors.get(path))
            for path, total in zip(singles, totals, strict=True)
        }
        larger = {path: dtype for path, dtype in dtypes.items() if dtype and path not in singles}
        results |= reduce_tensors(tensors, larger, op, peers)
    except OverflowError as error:  # all ranks have the same totals, so all get here
        raise peers.error(
            f"the {op} is too large for its type ({error}). Pass Python ints on all ranks, "
            "which stay exact, or floats"
        ) from None
    return _mapped(value, lambda path, _: results[path])


# What each rank has


def _mapped(value: object, change: Callable[[Path, object], object], path: Path = ()) -> object:
    """Return a value of the same form, with each leaf changed."""
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            result[key] = _mapped(item, change, (*path, key))
        return result
    if isinstance(value, list | tuple):
        items = [_mapped(item, change, (*path, index)) for index, item in enumerate(value)]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    return change(path, value)


def _name(path: Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _describe(value: object, op: str) -> tuple[Description, dict[Path, torch.Tensor]]:
    """Never raises, since the other ranks would then wait."""
    leaves: dict[Path, Leaf] = {}
    tensors: dict[Path, torch.Tensor] = {}
    torch_module, numpy = sys.modules.get("torch"), sys.modules.get("numpy")

    def note(path: Path, item: object) -> None:
        if numpy and isinstance(item, numpy.number | numpy.bool_):
            item = item.item()
        if isinstance(item, numbers.Real):
            leaves[path] = Leaf(cast(float, item))
        elif torch_module and isinstance(item, torch_module.Tensor):
            is_dense = item.layout == torch_module.strided and not item.is_nested
            if not is_dense or item.is_complex() or item.is_quantized or item.is_meta:
                raise TypeError(f"{_name(path)} is a complex, sparse, quantized or meta tensor")
            tensors[path] = item
            number = 0 if item.dim() or dtensors.is_dtensor(item) else item.item()
            leaves[path] = Leaf(number, tuple(item.shape), item.dtype)
        else:
            raise TypeError(f"{_name(path)} is a {type(item).__name__}")

    if not isinstance(op, str) or op not in _OPS:
        return Description("", {}, problem=f"op={op!r} is none of {', '.join(_OPS)}"), {}
    try:
        _mapped(value, note)
        ordered = {path: leaves[path] for path in sorted(leaves, key=repr)}
    except Exception as error:
        return Description(op, {}, problem=f"{error}. Pass real numbers or dense tensors"), {}
    return Description(op, ordered, any(map(dtensors.is_dtensor, tensors.values()))), tensors


def _form(mine: Description, size: int) -> str:
    """Return what must be equal for torch to combine the values; empty if Python has to."""
    limit = _EXACT_IN_A_FLOAT // (1 if mine.op in EXTREMES else size)
    is_exact = all(
        type(number) is float or (type(number) in (int, bool) and abs(number) <= limit)
        for number, _, _ in mine.leaves.values()
    )
    forms = {repr(path): (type(number), *rest) for path, (number, *rest) in mine.leaves.items()}
    if mine.problem or size == 1 or not is_exact or len(forms) < len(mine.leaves):
        return ""
    return repr((mine.op, mine.has_dtensors, forms))


def _exchange(mine: Description, peers: Peers) -> list[Description]:
    if peers.size == 1:
        by_rank = {peers.ranks()[0]: mine}
    else:
        payloads = peers.gather(PickledObject(mine).payload({}))
        loaded = unpickle_all(payloads, peers, "keys", "Use plain keys, such as strings")
        by_rank = cast(dict[int, Description], loaded)
    if problem := _mismatch(by_rank):
        raise peers.error(problem)
    return list(by_rank.values())


def _mismatch(by_rank: Mapping[int, Description]) -> str | None:
    for rank, description in by_rank.items():
        if description.problem:
            return f"on rank {rank}, {description.problem}"
    ops = [each.op for each in by_rank.values()]
    shapes = [{path: leaf.shape for path, leaf in d.leaves.items()} for d in by_rank.values()]
    if len(set(ops)) == 1 and all(each == shapes[0] for each in shapes):
        return None

    def differing(what: str, texts: Sequence[str]) -> list[str]:
        parts = who_has(zip(by_rank, texts, strict=True))
        return [f"{what} is {listed(parts, ' but ', 4)}"] if len(parts) > 1 else []

    def shown(shape: tuple[int, ...] | None) -> str:
        return "missing" if shape is None else f"of shape {list(shape)}" if shape else "a number"

    differences = differing("op", ops)
    for path in dict.fromkeys(path for each in shapes for path in each):
        differences += differing(_name(path), [shown(each.get(path)) for each in shapes])
    return f"{listed(differences, '; ', 6)}. Give every rank the same keys and shapes"


def _result_type(path: Path, leaves: Sequence[Leaf], op: str, peers: Peers) -> torch.dtype | None:
    """Return None if no rank has a tensor here."""
    if not (dtypes := sorted({leaf.dtype for leaf in leaves if leaf.dtype}, key=str)):
        return None
    if not all(leaf.dtype for leaf in leaves):  # as wide as the Python numbers beside it
        is_whole = all(isinstance(leaf.number, int) for leaf in leaves) and op != "mean"
        return torch.int64 if is_whole else torch.float64
    try:
        dtype = functools.reduce(torch.promote_types, dtypes)
    except RuntimeError:
        kinds = " and ".join(map(str, dtypes))
        raise peers.error(f"{_name(path)} mixes {kinds}. Give every rank one dtype") from None
    if dtype.is_floating_point or op in EXTREMES:
        return dtype
    return torch.float64 if op == "mean" else torch.int64
