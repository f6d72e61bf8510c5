"""Device meshes as groups, and DTensors as values."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mlenv import ConfigError, env


def dtensor_api():
    """Imported in the ranks alone, since it is slow."""
    if torch.__version__ >= "2.5":
        import torch.distributed.tensor as api
    else:
        import torch.distributed._tensor as api
    return api


def same(found, expected):
    return type(found) is torch.Tensor and repr(found.tolist()) == repr(expected.tolist())


def check_meshes_as_groups(mesh):
    rank = env.get_rank()
    pair = [rank % 2, rank % 2 + 2]
    env.barrier(group=mesh["dp"])
    assert env.all_gather(rank, group=mesh["dp"]) == pair
    assert env.all_reduce(rank, group=mesh["dp"]) == sum(pair)
    assert env.broadcast(rank, pair[1], group=mesh["dp"]) == pair[1]
    with pytest.raises(ConfigError, match=r"a mesh of 2 dimensions.* mesh\['dp'\]"):
        env.all_reduce(1, group=mesh)


def split(rng, full, mesh):
    """Return `full` as a DTensor of random placements, the same on every rank."""
    api = dtensor_api()
    can_average = full.is_floating_point() and torch.__version__ >= "2.10"  # on gloo
    partial = api.Partial(rng.choice(["sum", "min", "max", *["avg"] * can_average]))
    placements = rng.choices([api.Replicate(), api.Shard(0), api.Shard(1), partial], k=2)
    local = full
    for placement, position in zip(placements, mesh.get_coordinate(), strict=True):
        has_value = position == rng.randrange(2) or placement == api.Partial("avg")
        if placement.is_shard():
            local = local.chunk(2, placement.dim)[position]
        elif placement.is_partial() and not has_value:
            filler = {"sum": 0, "min": math.inf, "max": -math.inf}[partial.reduce_op]
            filler = filler if full.is_floating_point() else max(-99, min(99, filler))
            local = torch.full_like(local, filler)
    layout = {"shape": full.shape, "stride": full.stride()}
    return api.DTensor.from_local(local.contiguous(), mesh, placements, run_check=False, **layout)


def check_placements(mesh):
    rng = random.Random(8)
    for _ in range(25):
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64])
        edges = [math.nan, math.inf, -math.inf] if dtype.is_floating_point else []
        full = torch.tensor(rng.choices([*range(-4, 5), *edges], k=28), dtype=dtype).view(7, 4)
        tensor = split(rng, full, mesh)
        group, size = rng.choice([(None, 4), (mesh["dp"], 2)])
        op = rng.choice(["sum", "min", "max"])
        reduced = env.all_reduce({"a": [tensor]}, op, group=group)["a"][0]
        assert same(reduced, full * (size if op == "sum" else 1)), tensor.placements
        gathered = env.all_gather([SimpleNamespace(item={"a": tensor})], group=group)
        assert [same(each[0].item["a"], full) for each in gathered] == [True] * size
        assert same(env.broadcast(SimpleNamespace(item=tensor), 3).item, full)


def check_norms_and_orders(mesh):
    api, rank = dtensor_api(), env.get_rank()
    full = torch.arange(8.0)
    first, second = (api.distribute_tensor(t, mesh["tp"], [api.Shard(0)]) for t in (full, -full))
    assert env.all_reduce(first.norm(), "mean").item() == pytest.approx(full.norm().item())
    assert env.all_reduce(first.sum() if rank < 2 else 0) == 56  # as in a pipeline's last stage

    items = [("a", first), ("b", second)][:: 1 if rank % 2 else -1]
    for result in (
        env.all_reduce(dict(items), "max"),
        env.broadcast(SimpleNamespace(item=dict(items))).item,
    ):
        assert same(result["a"], full) and same(result["b"], -full)
    assert all(same(*each.values(), full) for each in env.all_gather({rank: first}))
    assert same(env.broadcast(first if rank < 2 else None), full)
    assert env.broadcast(first if rank else "plain") == "plain"

    uneven = api.distribute_tensor(full[:7], mesh["tp"], [api.Shard(0)])
    with torch.device("meta"):
        gathered = env.all_gather(uneven if rank < 2 else None)
    assert same(gathered[0], full[:7])

    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("all", "one"))["one"]
    assert same(env.all_reduce(first, group=alone), full)
    assert same(env.all_gather(first, group=alone)[0], full)
    assert same(env.broadcast(first, rank, group=alone), full)


def check_refusals(mesh):
    api, rank = dtensor_api(), env.get_rank()
    tensor = api.distribute_tensor(torch.ones(4), mesh["tp"], [api.Shard(0)])
    for call in (env.all_reduce, env.all_gather, env.broadcast):
        with pytest.raises(ConfigError, match=r"needs every rank of its mesh.* rank 1 does not"):
            call(torch.ones(4) if rank == 1 else tensor)
    copies = api.distribute_tensor(torch.ones(4), mesh["tp"], [api.Replicate()])
    assert same(env.broadcast(None if rank else copies), torch.ones(4))

    lower = DeviceMesh("cpu", [0, 1])
    outside = api.DTensor.from_local(torch.ones(()), lower, [api.Replicate()], run_check=False)
    with pytest.raises(ConfigError, match="mesh does not include rank 2"):
        env.all_reduce(outside)
    assert env.broadcast(outside) == 1
    if rank > 1:
        with pytest.raises(ConfigError, match=f"no group that rank {rank} is in"):
            env.barrier(group=lower)


@pytest.mark.distributed(world_size=4)
def test_meshes_and_dtensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for check in (check_meshes_as_groups, check_placements, check_norms_and_orders, check_refusals):
        check(mesh)
    assert env.all_reduce(1) == 4
