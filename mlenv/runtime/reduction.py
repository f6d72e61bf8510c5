"""The arithmetic of `all_reduce()`.

Every rank first gets every rank's description. That shows a mismatch to all, and carries the
single numbers, which Python combines exactly. Other tensors take at most three more collectives.
"""

from __future__ import annotations

import copy
import functools
import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mlenv.core.wording import listed, name_ranks
from mlenv.runtime import transport

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_OPS = ("sum", "mean", "min", "max")
Path = tuple[Hashable, ...]  # the keys and indices that lead to a leaf


class Leaf(NamedTuple):
    number: Any  # None for a tensor with dimensions
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a Python number


class Description(NamedTuple):
    op: str
    leaves: dict[Path, tuple[Any, ...]]  # as plain tuples, which pickle several times faster
    problem: str


def _mapped(value: object, change: Callable[[Path, Any], object], path: Path = ()) -> object:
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


def describe(value: object, op: str) -> tuple[Description, dict[Path, torch.Tensor]]:
    """Never raises, since the other ranks would then wait."""
    leaves: dict[Path, tuple[Any, ...]] = {}
    tensors: dict[Path, torch.Tensor] = {}
    problems = [] if op in _OPS else [f"op={op!r} is none of {', '.join(_OPS)}"]
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())

    def note(path: Path, item: Any) -> None:
        is_tensor = isinstance(item, tensor_type)
        if is_tensor and not item.is_complex() and not item.is_sparse:
            tensors[path] = item
            leaves[path] = (None if item.dim() else item.item(), tuple(item.shape), item.dtype)
        elif isinstance(item, numbers.Real):
            leaves[path] = (item.item() if hasattr(item, "item") else item, (), None)  # NumPy's
        else:
            kind = "complex or sparse tensor" if is_tensor else type(item).__name__
            problems.append(f"{_name(path)} is a {kind}. Pass real numbers or dense tensors")

    _mapped(value, note)
    return Description(str(op), leaves, problems[0] if problems else ""), tensors


def mismatch(by_rank: Mapping[int, Description]) -> str | None:
    for rank, description in by_rank.items():
        if description.problem:
            return f"on rank {rank}, {description.problem}"
    everyones = list(by_rank.values())
    forms = [{path: leaf[1] for path, leaf in each.leaves.items()} for each in everyones]
    if all(
        (each.op, form) == (everyones[0].op, forms[0])
        for each, form in zip(everyones, forms, strict=True)
    ):
        return None

    def differing(what: str, texts: Sequence[str]) -> list[str]:
        ranks_by_text = defaultdict(list)
        for rank, text in zip(by_rank, texts, strict=True):
            ranks_by_text[text].append(rank)
        parts = [f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_text.items()]
        return [f"{what} is {listed(parts, ' but ', 4)}"] if len(parts) > 1 else []

    def shown(shape: tuple[int, ...] | None) -> str:
        return "missing" if shape is None else f"of shape {list(shape)}" if shape else "a number"

    differences = differing("op", [each.op for each in everyones])
    for path in dict.fromkeys(path for form in forms for path in form):
        differences += differing(_name(path), [shown(form.get(path)) for form in forms])
    return f"{listed(differences, '; ', 6)}. Give every rank the same keys and shapes"


def reduce(
    value: object,
    tensors: Mapping[Path, torch.Tensor],
    everyones: Sequence[Description],
    group: ProcessGroup | None,
) -> object:
    op, results = everyones[0].op, dict[Path, object]()
    batches: dict[torch.dtype, dict[Path, torch.dtype]] = defaultdict(dict)
    for path in everyones[0].leaves:  # in one order on every rank
        leaves = [Leaf(*each.leaves[path]) for each in everyones]
        if leaves[0].shape:
            dtype = _result_type(leaves, op)
            batches[_working_type(dtype)][path] = dtype
        else:
            results[path] = number = _combine([leaf.number for leaf in leaves], op)
            if path in tensors:
                results[path] = tensors[path].new_tensor(number, dtype=_result_type(leaves, op))
    for working, batch in batches.items():
        parts = _reduce_tensors(
            [tensors[path] for path in batch], working, op, len(everyones), group
        )
        for (path, dtype), part in zip(batch.items(), parts, strict=True):
            results[path] = part.to(tensors[path].device, dtype).view(tensors[path].shape)
    return _mapped(value, lambda path, _: results[path])


def _combine(terms: Sequence[float], op: str) -> float:
    if op in ("sum", "mean"):
        return sum(terms) if op == "sum" else sum(terms) / len(terms)
    # Python's own would drop a NaN or not, depending on its rank.
    return next((term for term in terms if term != term), (min if op == "min" else max)(terms))


def _result_type(leaves: Sequence[Leaf], op: str) -> torch.dtype:
    import torch

    dtype = functools.reduce(torch.promote_types, {leaf.dtype for leaf in leaves if leaf.dtype})
    if dtype.is_floating_point:
        return dtype
    if op == "mean" or any(isinstance(leaf.number, float) for leaf in leaves):
        return torch.float64
    is_all_tensors = all(leaf.dtype for leaf in leaves)
    return dtype if op != "sum" and is_all_tensors else torch.int64


def _working_type(dtype: torch.dtype) -> torch.dtype:
    import torch

    if not dtype.is_floating_point:
        return torch.int64
    return torch.float64 if dtype == torch.float64 else torch.float32


def _reduce_tensors(
    tensors: Sequence[torch.Tensor],
    working: torch.dtype,
    op: str,
    count: int,
    group: ProcessGroup | None,
) -> Sequence[torch.Tensor]:
    import torch
    import torch.distributed as dist

    if count == 1:
        return [tensor.detach().to(working, copy=True).flatten() for tensor in tensors]
    # Ranks may hold theirs on different kinds of device, so where they are cannot decide.
    device = transport.device_for(group, prefer_own=True)
    flat = torch.cat([tensor.detach().to(device, working).flatten() for tensor in tensors])
    if flat.numel():
        how = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
        dist.all_reduce(flat, how, group=group)
    flat = flat / count if op == "mean" else flat
    return torch.split(flat, [tensor.numel() for tensor in tensors])
