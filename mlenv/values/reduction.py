"""`all_reduce()`: checks that the ranks' values have one form, and combines them leaf by leaf.

The ranks first compare a digest of that form. While it is the same, torch combines everything, and
a rank's work does not grow with the world. Otherwise every rank gets every rank's description,
which shows a mismatch to all, and lets Python combine the single numbers exactly.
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
    """A number or a tensor within a value, less the data of a tensor with dimensions."""

    number: float  # 0 for a tensor with dimensions, and for a DTensor
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a Python number


class Description(NamedTuple):
    """What one rank has passed to `all_reduce()`."""

    op: str
    leaves: dict[Path, Leaf]  # in one order on every rank
    has_dtensors: bool = False
    problem: str = ""  # why it cannot be reduced


def reduce(value: object, op: str, peers: Peers) -> object:
    """Return a value of the same form, in which each leaf combines those of all ranks."""
    mine, tensors = _describe(value, op)
    form = _form(mine, peers.size)
    is_alike = peers.tally(form).is_unanimous and form != ""
    descriptions = [mine] if is_alike else _exchange(mine, peers)
    if any(each.has_dtensors for each in descriptions):
        return reduce(_without_dtensors(value, tensors, peers), op, peers)

    try:
        results = _reduce_leaves(descriptions, tensors, op, peers, is_alike=is_alike)
    except OverflowError as error:  # all ranks have the same totals, so all get here
        raise peers.error(
            f"the {op} is too large for its type ({error}). Pass Python ints on all ranks, "
            "which stay exact, or floats"
        ) from None
    return _mapped(value, lambda path, _: results[path])


def _without_dtensors(value: object, tensors: Mapping[Path, torch.Tensor], peers: Peers) -> object:
    """Return `value` with each DTensor replaced by its full value."""
    named = [
        dtensors.Named(_name(path), tensor)
        for path, tensor in tensors.items()
        if dtensors.is_dtensor(tensor)
    ]
    full_values = dtensors.full_values(named, peers)
    return _mapped(value, lambda _, item: full_values.get(id(item), item))


def _reduce_leaves(
    descriptions: Sequence[Description],
    tensors: Mapping[Path, torch.Tensor],
    op: str,
    peers: Peers,
    *,
    is_alike: bool,
) -> dict[Path, object]:
    """Return the result for each path.

    `descriptions` has every rank's; with `is_alike`, this rank's alone stands for all.
    """
    dtypes = {}
    terms = {}  # of the single numbers, one for each description
    with_dimensions = {}
    for path, first in descriptions[0].leaves.items():
        leaves = [each.leaves[path] for each in descriptions]
        dtype = dtypes[path] = _result_type(path, leaves, op, peers)
        if dtype is not None and first.shape:
            with_dimensions[path] = dtype
        else:
            terms[path] = [leaf.number for leaf in leaves]

    if is_alike:
        totals = combine_by_torch([own for (own,) in terms.values()], op, peers)
    else:
        totals = [combine_in_python(everyones, op) for everyones in terms.values()]
    results: dict[Path, object] = {
        path: as_result(total, dtypes[path], tensors.get(path))
        for path, total in zip(terms, totals, strict=True)
    }
    results.update(reduce_tensors(tensors, with_dimensions, op, peers))
    return results


# What each rank has


def _mapped(value: object, change: Callable[[Path, object], object], path: Path = ()) -> object:
    """Return a value of the same form, with each leaf changed."""
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}  # a subclass keeps its type
        for key, item in value.items():
            result[key] = _mapped(item, change, (*path, key))
        return result
    if isinstance(value, list | tuple):
        items = [_mapped(item, change, (*path, index)) for index, item in enumerate(value)]
        if hasattr(value, "_make"):  # a named tuple
            return value._make(items)
        return items if isinstance(value, list) else tuple(items)
    return change(path, value)


def _name(path: Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _describe(value: object, op: str) -> tuple[Description, dict[Path, torch.Tensor]]:
    """Return this rank's description, and its tensors.

    It never raises, since the other ranks would then wait.
    """
    if not isinstance(op, str) or op not in _OPS:
        return Description("", {}, problem=f"op={op!r} is none of {', '.join(_OPS)}"), {}

    leaves: dict[Path, Leaf] = {}
    tensors: dict[Path, torch.Tensor] = {}

    def note(path: Path, item: object) -> None:
        leaves[path] = _to_leaf(path, item)
        if leaves[path].dtype is not None:
            tensors[path] = cast("torch.Tensor", item)

    try:
        _mapped(value, note)
        ordered = {path: leaves[path] for path in sorted(leaves, key=repr)}
    except Exception as error:
        return Description(op, {}, problem=f"{error}. Pass real numbers or dense tensors"), {}
    has_dtensors = any(map(dtensors.is_dtensor, tensors.values()))
    return Description(op, ordered, has_dtensors), tensors


def _to_leaf(path: Path, item: object) -> Leaf:
    """Describe `item`, or raise `TypeError`. It imports neither NumPy nor torch."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(item, numpy.number | numpy.bool_):
        item = item.item()
    if isinstance(item, numbers.Real):
        return Leaf(cast(float, item))
    if not (sys.modules.get("torch") and isinstance(item, torch.Tensor)):
        raise TypeError(f"{_name(path)} is a {type(item).__name__}")

    is_dense = item.layout == torch.strided and not item.is_nested
    if not is_dense or item.is_complex() or item.is_quantized or item.is_meta:
        raise TypeError(f"{_name(path)} is a complex, sparse, quantized or meta tensor")
    number = 0 if item.dim() or dtensors.is_dtensor(item) else item.item()
    return Leaf(number, tuple(item.shape), item.dtype)


def _form(mine: Description, size: int) -> str:
    """Return what must be equal for torch to combine the values; empty if Python has to."""
    if mine.problem or size == 1:
        return ""
    limit = _EXACT_IN_A_FLOAT if mine.op in EXTREMES else _EXACT_IN_A_FLOAT // size
    if not all(_is_exact_in_torch(leaf.number, limit) for leaf in mine.leaves.values()):
        return ""
    forms = {
        repr(path): (type(leaf.number), leaf.shape, leaf.dtype)
        for path, leaf in mine.leaves.items()
    }
    if len(forms) < len(mine.leaves):  # two keys look alike, so their order is not certain
        return ""
    return repr((mine.op, mine.has_dtensors, forms))


def _is_exact_in_torch(number: float, limit: int) -> bool:
    if type(number) in (int, bool):
        return abs(number) <= limit
    return type(number) is float


# What the ranks have together


def _exchange(mine: Description, peers: Peers) -> list[Description]:
    """Return every rank's description. If they do not fit together, all ranks raise."""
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
    shapes = [_shapes(each) for each in by_rank.values()]
    if len(set(ops)) == 1 and all(each == shapes[0] for each in shapes):
        return None

    def differing(what: str, texts: Sequence[str]) -> list[str]:
        parts = who_has(zip(by_rank, texts, strict=True))
        return [f"{what} is {listed(parts, ' but ', 4)}"] if len(parts) > 1 else []

    differences = differing("op", ops)
    for path in dict.fromkeys(path for each in shapes for path in each):
        differences += differing(_name(path), [_shown(each.get(path)) for each in shapes])
    return f"{listed(differences, '; ', 6)}. Give every rank the same keys and shapes"


def _shapes(description: Description) -> dict[Path, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in description.leaves.items()}


def _shown(shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return "missing"
    return f"of shape {list(shape)}" if shape else "a number"


def _result_type(path: Path, leaves: Sequence[Leaf], op: str, peers: Peers) -> torch.dtype | None:
    """Return the dtype that holds the result of these leaves; None if none is a tensor."""
    dtypes = sorted({leaf.dtype for leaf in leaves if leaf.dtype}, key=str)
    if not dtypes:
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
