import collections
import math
import random
import threading

import numpy
import pytest
import torch
import torch.distributed as dist

from mlenv import ConfigError, MlenvError, NotSetError, env

PLAIN = {"sum": sum, "mean": lambda terms: sum(terms) / len(terms), "min": min, "max": max}
Pair = collections.namedtuple("Pair", "left right")


def random_values(rng, count, depth=2):
    """Return a value for each of `count` ranks, all of one form."""
    kind = rng.choice(["number", "number", "tensor", *["dict", "list", "pair"] * bool(depth)])
    if kind == "number":
        makers = [lambda: rng.randint(-(10**30), 10**30), rng.random, lambda: 0, lambda: True]
        return [rng.choice(makers)() for _ in range(count)]
    if kind == "tensor":
        size, types = rng.randint(0, 3), [torch.int8, torch.int64, torch.float64, torch.bfloat16]
        dtype = rng.choice(types)
        rows = [[6 * rng.randint(10, 20) for _ in range(size)] for _ in range(count)]
        return [torch.tensor(row, dtype=dtype) for row in rows]
    parts = [random_values(rng, count, depth - 1) for _ in range(2)]
    if kind == "dict":
        return [
            dict(rng.sample([*zip("ab", own, strict=True)], 2)) for own in zip(*parts, strict=True)
        ]
    return [Pair(*own) if kind == "pair" else list(own) for own in zip(*parts, strict=True)]


def assert_reduced(result, mine, everyones, op):
    if isinstance(mine, torch.Tensor):
        columns = zip(*(each.tolist() for each in everyones), strict=True)
        assert result.tolist() == [PLAIN[op](column) for column in columns]
        assert result is not mine and (result.dtype == mine.dtype or not mine.is_floating_point())
    elif isinstance(mine, dict | list | tuple):
        assert type(result) is type(mine) and len(result) == len(mine)
        for key in mine if isinstance(mine, dict) else range(len(mine)):
            assert_reduced(result[key], mine[key], [each[key] for each in everyones], op)
    else:
        assert (result, type(result)) == (PLAIN[op](everyones), type(PLAIN[op](everyones)))


def check_against_plain_python():
    rng = random.Random(2)
    for _ in range(150):
        everyones, op = random_values(rng, env.get_world_size()), rng.choice(list(PLAIN))
        mine = everyones[env.get_rank()]
        before = repr(mine)
        assert_reduced(env.all_reduce(mine, op), mine, everyones, op)
        assert repr(mine) == before


def test_alone_with_no_group():
    check_against_plain_python()
    assert (env.all_gather("a"), env.broadcast("b")) == (["a"], "b")
    for call in (lambda: env.all_reduce(1, "avg"), lambda: env.broadcast(1, src=1)):
        with pytest.raises(ConfigError):
            call()


@pytest.mark.distributed(world_size=[1, 3])
def test_reductions_match_plain_python():
    check_against_plain_python()


def test_a_larger_world_needs_a_group():
    env.set_dist(rank=1, world_size=2)
    for call in (env.all_reduce, env.all_gather, env.broadcast):
        with pytest.raises(NotSetError, match=r"init\(\) first"):
            call(1)


@pytest.mark.distributed(world_size=3)
def test_numbers_beside_scalar_tensors():
    rank = env.get_rank()
    total = env.all_reduce([0, torch.tensor(0.5, requires_grad=True), numpy.float32(2)][rank])
    assert total == 2.5 and isinstance(total, torch.Tensor) == (rank == 1)
    assert env.all_reduce([torch.tensor(1), 0.25, 0][rank]) == 1.25
    assert env.all_reduce(torch.tensor(2**60 + rank)).item() == 3 * 2**60 + 3
    assert math.isnan(env.all_reduce([1, math.nan, 2][rank], "max"))
    mixed = torch.ones(2, dtype=[torch.int32, torch.float32, torch.bool][rank])
    assert env.all_reduce(mixed).tolist() == [3, 3]


@pytest.mark.distributed(world_size=3)
def test_a_mismatch_is_named_on_every_rank_and_the_job_goes_on():
    is_odd = env.get_rank() == 2
    for usual, odd, words in [
        (
            {"loss": 1},
            {"loss": 1, "acc": 2},
            r"value\['acc'\] is missing on ranks 0-1 but a number on",
        ),
        (torch.ones(2), torch.ones(3), r"shape \[2\] on ranks 0-1 but of shape \[3\] on rank 2"),
        ([1, 2], [1], r"value\[1\] is a number on ranks 0-1 but missing on rank 2"),
        ({"loss": 1}, {"loss": None}, r"on rank 2, value\['loss'\] is a NoneType"),
    ]:
        with pytest.raises(MlenvError, match=words):
            env.all_reduce(odd if is_odd else usual)
    with pytest.raises(MlenvError, match="op is sum on ranks 0-1 but max on rank 2"):
        env.all_reduce(1, "max" if is_odd else "sum")
    for call in (env.all_gather, lambda obj: env.broadcast(obj, 2)):
        with pytest.raises(MlenvError, match="rank 2's object cannot be pickled"):
            call(threading.Lock() if is_odd else 1)
    assert env.all_reduce(1) == 3


@pytest.mark.distributed(world_size=3)
def test_objects_and_subgroups():
    rank, group = env.get_rank(), dist.new_group([1, 2])
    gathered = env.all_gather({"text": "x" * 1000 * rank, "tensor": torch.full((rank,), rank)})
    assert [(len(each["text"]), each["tensor"].tolist()) for each in gathered] == [
        (0, []),
        (1000, [1]),
        (2000, [2, 2]),
    ]
    assert env.broadcast(None if rank == 1 else rank, src=1) is None
    if rank == 0:
        with pytest.raises(ConfigError, match="no group that rank 0 is in"):
            env.all_reduce(1, group=group)
        return
    assert env.all_reduce([rank, torch.ones(1)], group=group) == [3, 2]
    assert (env.all_gather(rank, group=group), env.broadcast(rank, 2, group=group)) == ([1, 2], 2)
    with pytest.raises(ConfigError, match="which has ranks 1-2"):
        env.broadcast(rank, group=group)


@pytest.mark.distributed(world_size=2)
def test_twenty_metrics_take_few_collectives():
    from mlenv.runtime import torch_private

    def count(size):
        before = torch_private.collectives(0)[-1].number
        env.all_reduce({n: [n / 2, torch.tensor(n), torch.ones(2)] for n in range(size)})
        return torch_private.collectives(0)[-1].number - before

    assert count(20) == count(1) == 3


@pytest.mark.parametrize(("rank", "local_rank", "ran"), [(0, 0, "mlp"), (2, 0, "l"), (3, 1, "")])
def test_only_on_a_master(capsys, rank, local_rank, ran):
    env.set_dist(rank, local_rank, 4, 2)
    env.master_only()(print)("m", end="")
    env.master_only(local=True)(print)("l", end="")
    env.print_master("p", end="")
    assert capsys.readouterr().out == ran


@pytest.mark.gpu
def test_on_a_group_that_is_nccl_only():
    from mlenv.runtime import transport

    with env.init("nccl") as ctx:
        assert transport.gather_bytes(b"text", None) == [b"text"]
        assert transport.broadcast_bytes(b"text", 0, None) == b"text"
        assert env.all_reduce(torch.ones(2, device=ctx.device)).device == ctx.device
