"""Turns DTensors into their full values, once it is certain that the other ranks do so too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from mlenv.core.wording import grouped, listed
from mlenv.runtime import dist, torch
from mlenv.values.transport import Peers

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Named(NamedTuple):
    name: str  # where it stands in the value, which matches it with the other ranks' parts
    tensor: DTensor


class _Outline(NamedTuple):
    """What the ranks of a DTensor's mesh must agree on."""

    name: str
    form: str


_ByMesh = Mapping[tuple[int, ...], Sequence[_Outline]]  # by the mesh's ranks


def is_dtensor(tensor: torch.Tensor) -> TypeGuard[DTensor]:
    """Tell a DTensor by its interface: the class takes a second to import, and has moved."""
    return hasattr(type(tensor), "full_tensor") and hasattr(tensor, "placements")


def is_in_mesh(tensor: DTensor) -> bool:
    return tensor.device_mesh.get_coordinate() is not None


def full_values(named: Sequence[Named], peers: Peers) -> dict[int, torch.Tensor]:
    """Return the full value of each, by its `id()`. Every rank calls this, even with none."""
    ordered = sorted(named, key=lambda each: each.name)  # dicts may differ in their order
    spread = [each for each in ordered if _needs_others(each.tensor)]
    is_inside = all(is_in_mesh(each.tensor) for each in spread)
    outlines = [_outline(each) for each in spread]
    is_unanimous = peers.tally(repr((is_inside, outlines))).is_unanimous
    if not (is_unanimous and is_inside):
        meshes = [_ranks_of_mesh(each.tensor) for each in spread]
        mine = grouped(zip(meshes, outlines, strict=True))
        if problem := _mismatch(peers.gather(mine)):
            raise peers.error(problem)
    return {id(each.tensor): _full_value(each.tensor) for each in ordered}


def _needs_others(tensor: DTensor) -> bool:
    return not (is_in_mesh(tensor) and all(each.is_replicate() for each in tensor.placements))


def _ranks_of_mesh(tensor: DTensor) -> tuple[int, ...]:
    return tuple(tensor.device_mesh.mesh.flatten().tolist())


def _outline(named: Named) -> _Outline:
    name, tensor = named
    mesh = list(tensor.device_mesh.shape)
    return _Outline(name, f"{tensor.dtype}{list(tensor.shape)} as {tensor.placements} on {mesh}")


def _mismatch(by_rank: Mapping[int, _ByMesh]) -> str | None:
    """Say why some DTensor cannot be assembled, if one cannot.

    Ranks may pass different ones, as the stages of a pipeline do, but not the ranks of one mesh.
    """
    checked = set()
    for rank, by_mesh in by_rank.items():
        for mesh, ours in by_mesh.items():
            if rank not in mesh:
                return (
                    f"{ours[0].name} is a DTensor whose mesh does not include rank {rank}, which "
                    "so has no value for it. Pass it only on the ranks of its mesh"
                )
            if mesh in checked:
                continue
            checked.add(mesh)
            if problem := _mismatch_in_mesh(mesh, rank, by_rank):
                return problem
    return None


def _mismatch_in_mesh(
    mesh: tuple[int, ...], rank: int, by_rank: Mapping[int, _ByMesh]
) -> str | None:
    """Compare what `rank` passes on `mesh` with what that mesh's other ranks in the group pass."""
    ours = by_rank[rank][mesh]
    for other in mesh:
        if other not in by_rank:
            continue
        theirs = by_rank[other].get(mesh, [])
        # Names serve only to pair the parts, so a single DTensor may have any.
        is_only_one = len(ours) == len(theirs) == 1 and ours[0].form == theirs[0].form
        if ours != theirs and not is_only_one:
            return (
                f"a DTensor's full value needs every rank of its mesh, but rank {rank} "
                f"passes {_shown(ours, theirs)} and rank {other} {_shown(theirs, ours)}. "
                "Pass the same DTensors on all of them, or call full_tensor() first"
            )
    return None


def _shown(outlines: Sequence[_Outline], others: Sequence[_Outline]) -> str:
    extra = [f"{each.name} ({each.form})" for each in outlines if each not in others]
    return listed(extra, most=2) or "does not"


def _full_value(tensor: DTensor) -> torch.Tensor:
    tensor = tensor.detach()  # type: ignore[assignment]
    mesh = tensor.device_mesh
    placements = tensor.placements
    extremes = [
        dimension
        for dimension, placement in enumerate(placements)
        if getattr(placement, "reduce_op", "") in ("min", "max")
    ]
    if extremes and tensor.is_floating_point():
        # A backend's minimum or maximum may drop a NaN, unless all parts have it.
        local = tensor.to_local()
        nans = local.isnan().int().contiguous()
        for dimension in extremes:
            dist.all_reduce(nans, group=mesh.get_group(dimension))
        local = local.masked_fill(nans > 0, float("nan"))
        tensor = type(tensor).from_local(
            local, mesh, placements, run_check=False, shape=tensor.shape, stride=tensor.stride()
        )
    return tensor.full_tensor()
