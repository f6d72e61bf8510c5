import collections
import contextlib
import cProfile
import fractions
import gc
import logging
import math
import pickle
import random
import re
import threading
import tracemalloc
import warnings
import weakref
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlenv import ConfigError, MlenvError, NotSetError, env

PLAIN = {"sum": sum, "mean": lambda terms: sum(terms) / len(terms), "min": min, "max": max}
Pair = collections.namedtuple("Pair", "left right")


def random_values(rng, count, depth=2):
    """Return a value for each of `count` ranks, all of one form."""
    kind = rng.choice(["number", "number", "tensor", *["dict", "list", "pair"] * bool(depth)])
    if kind == "number":
        makers = [lambda: rng.randint(-(10**30), 10**30), lambda: 0, lambda: True]
        makers += [lambda: rng.randint(0, 2**40) / 2**40]  # whose sum does not depend on the order
        makers += [lambda: rng.randint(-(2**53), 2**53), lambda: rng.randint(-9, 9)]
        makers = rng.choice([makers, [rng.choice(makers)]])  # which takes the other path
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
        kinds = set(map(type, everyones))
        if float in kinds or op == "mean":
            kind = float
        else:
            kind = bool if kinds == {bool} and op != "sum" else int
        assert (result, type(result)) == (kind(PLAIN[op](everyones)), kind)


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


@pytest.mark.life
@pytest.mark.distributed(world_size=[1, 3])
def test_reductions_match_plain_python():
    check_against_plain_python()


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e5m2, torch.float8_e4m3fn]
INTEGERS = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]


def edge_values(dtype, op):
    if dtype == torch.bool:
        return [False, True]
    if dtype.is_floating_point:
        return [0.0, 1.5, -6.0, 12.0, math.nan, math.inf, -math.inf]
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    limit = {"sum": 2**61, "mean": 2**50}.get(op, 2**64)
    return [max(low, -limit), min(high, limit), min(high, limit) // 2 + 1, 0, 3]


def plainly(terms, op):
    return math.nan if any(term != term for term in terms) else PLAIN[op](terms)


@pytest.mark.distributed(world_size=3)
def test_every_dtype_at_its_edges():
    rng, rank = random.Random(5), env.get_rank()
    for op in PLAIN:
        cases = {}
        for dtype in (*FLOATS, *INTEGERS, torch.bool):
            rows = [rng.choices(edge_values(dtype, op), k=40) for _ in range(3)]
            cases[dtype] = [torch.tensor(row, dtype=dtype) for row in rows]
        vectors = env.all_reduce({dtype: rows[rank] for dtype, rows in cases.items()}, op)
        for dtype, rows in cases.items():
            columns = zip(*(row.tolist() for row in rows), strict=True)
            keeps_type = dtype.is_floating_point or op in ("min", "max")
            kind = dtype if keeps_type else torch.float64 if op == "mean" else torch.int64
            expected = torch.tensor([plainly(column, op) for column in columns], dtype=kind)
            singles = env.all_reduce(list(rows[rank]), op)
            assert {vectors[dtype].dtype, *(single.dtype for single in singles)} == {kind}
            for found in (vectors[dtype].tolist(), [single.item() for single in singles]):
                assert repr(found) == repr(expected.tolist()), (op, dtype)
        for owner in range(3):
            for others in (1.0, 1):
                assert math.isnan(env.all_reduce(math.nan if rank == owner else others, op))

    # Half precision is widened first: these sums would overflow, or round at each step.
    assert env.all_reduce(torch.full([2], 60_000.0).half(), "mean").tolist() == [60_000] * 2
    for dtype, big in ((torch.float16, 2048), (torch.bfloat16, 256)):
        ones = torch.ones(3, dtype=dtype).index_fill(0, torch.tensor(rank), big)
        assert env.all_reduce(ones).tolist() == [big + 2] * 3

    # Nor does a result that fits overflow on its way, in any type, or a tiny one vanish beside it.
    for dtype in FLOATS[:4]:
        limits = torch.finfo(dtype)
        values = torch.tensor([limits.max, limits.min, limits.tiny * limits.eps], dtype=dtype)
        assert torch.equal(env.all_reduce(values, "mean"), values)
        assert env.all_reduce(list(values), "mean") == list(values)
        assert env.all_reduce(values)[:2].tolist() == [math.inf, -math.inf]
        large = torch.full([3], 2.0 ** (math.frexp(limits.max)[1] - 1), dtype=dtype)
        signs = torch.ones(3, dtype=dtype).index_fill(0, torch.tensor(rank), -1)
        assert torch.equal(env.all_reduce(large * signs), large)
    assert env.all_reduce(2.0**1023, "mean") == 2.0**1023
    assert env.all_reduce([1.5 * 2.0**1023, 1.5 * 2.0**1023, 0][rank], "mean") == 2.0**1023

    for large in (
        torch.tensor([1, 2**62]),
        torch.tensor(-(2**62)),
        torch.tensor([-1]).to(INTEGERS[-1]),
    ):
        with pytest.raises(ConfigError, match="the sum is too large for its type"):
            env.all_reduce(large)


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
    beside = env.all_reduce([torch.tensor(1, dtype=torch.float16), 100_000, 100_000][rank])
    assert env.all_gather(float(beside)) == [200_001] * 3
    assert len(set(env.all_gather(float(env.all_reduce([torch.tensor(0.1), 0, 0.2][rank]))))) == 1
    flags = [env.all_reduce(numpy.bool_(rank > 0), op) for op in ("sum", "min", "max")]
    assert repr(flags) == "[2, False, True]"
    assert repr([env.all_reduce([1, 0.5, 0][rank], op) for op in ("min", "max")]) == "[0.0, 1.0]"
    assert repr(env.all_reduce([True, 0, 0][rank], "max")) == "1"
    assert env.all_reduce(fractions.Fraction(1, 3)) == 1
    mixed = torch.ones(2, dtype=[torch.int32, torch.float32, torch.bool][rank])
    assert env.all_reduce(mixed).tolist() == [3, 3]


class NotForRank1:
    """Loads like an object of a package that one node lacks."""

    def __reduce__(self):
        source = "import mlenv\nif mlenv.get_rank() == 1: raise ImportError('not here')"
        return exec, (source, {})


def freed():
    """Return a tensor as FSDP leaves one between its uses."""
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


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
        ({"a": 1}, {threading.Lock(): 1}, "rank 2's keys cannot be pickled"),
        ({"a": 1}, {NotForRank1(): 1}, "rank 2's keys cannot be unpickled on rank 1"),
        (torch.ones(2), torch.ones(2, device="meta"), "on rank 2, value is a .* meta tensor"),
        (torch.ones(2).int(), torch.ones(2).to(torch.uint64), "mixes torch.int32 and torch.uint64"),
    ]:
        with pytest.raises(MlenvError, match=words):
            env.all_reduce(odd if is_odd else usual)
    with pytest.raises(MlenvError, match="op is sum on ranks 0-1 but max on rank 2"):
        env.all_reduce(1, "max" if is_odd else "sum")
    for call in (env.all_gather, lambda obj: env.broadcast(obj, 2)):
        with pytest.raises(MlenvError, match="rank 2's object cannot be pickled"):
            call(threading.Lock() if is_odd else 1)
        with pytest.raises(MlenvError, match="rank 2's object cannot be unpickled on rank 1: Imp"):
            call(NotForRank1() if is_odd else 1)
        with pytest.raises(MlenvError, match=r"rank 2's object cannot be \w*pickled"):
            call(freed() if is_odd else 1)
    for source in (1, 3, -1, None, True, "0", torch.zeros(2)):
        words = re.escape(f"src is 0 on ranks 0-1 but {source!r} on rank 2")
        with pytest.raises(ConfigError, match=words):
            env.broadcast(1, source if is_odd else 0)
    with pytest.raises(ConfigError, match="src is 1 on rank 0 but 2 on rank 1 but 3 on rank 2"):
        env.broadcast(1, src=env.get_rank() + 1)
    with pytest.raises(ConfigError, match="src=3 names no rank of the group"):
        env.broadcast(1, src=3)
    assert env.broadcast(env.get_rank(), [2, numpy.int64(2), torch.tensor(2)][env.get_rank()]) == 2
    for other in (env.all_gather, env.broadcast):
        with pytest.raises(MlenvError, match="the ranks are in different collectives"):
            (other if is_odd else env.all_reduce)(1)
    assert env.all_reduce(1) == 3


@pytest.mark.distributed(world_size=2)
def test_meeting_a_collective_of_ddp_is_named():
    if env.get_rank() == 0:
        with contextlib.suppress(RuntimeError):  # once the other rank has gone
            dist.all_reduce(torch.ones(5))  # as in the backward() of a Linear(4, 1)
    else:
        with pytest.raises(MlenvError, match="the ranks are in different collectives"):
            env.all_reduce({"loss": 0.5})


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
        for call in (env.barrier, lambda group: env.all_reduce(1, group=group)):
            with pytest.raises(ConfigError, match="no group that rank 0 is in"):
                call(group=group)
        return
    env.barrier(group=group)
    assert env.all_reduce([rank, torch.ones(1)], group=group) == [3, 2]
    assert (env.all_gather(rank, group=group), env.broadcast(rank, 2, group=group)) == ([1, 2], 2)
    with pytest.raises(ConfigError, match="which has ranks 1-2"):
        env.broadcast(rank, group=group)


def check_results_are_new():
    rank, size = env.get_rank(), env.get_world_size()
    buffer = [rank, torch.full([2], rank), numpy.full(2, rank)]
    gathered, first = env.all_gather(buffer), env.broadcast(buffer)
    buffer[1].fill_(-1)
    buffer[1].untyped_storage().resize_(64)  # the call has left it resizable
    buffer[2].fill(-1)
    buffer.clear()
    for owner, (number, tensor, array) in zip([*range(size), 0], [*gathered, first], strict=True):
        assert [number, *tensor.tolist(), *array.tolist()] == [owner] * 5
        tensor.resize_(100).fill_(-2)
        array.fill(-2)


def check_every_kind_of_tensor():
    z, values = torch.tensor([1 + 2j, 3 - 4j]), torch.arange(24.0).view(1, 2, 3, 4)
    noted = values[0, 1]
    noted.note = "kept"
    dense = [z, torch.view_as_real(z), z.conj(), z.conj().imag, values, values.view(torch.uint8)]
    dense += [values.contiguous(memory_format=torch.channels_last), values.mT, noted]
    dense += [torch.ones(3).to(dtype) for dtype in (*FLOATS, *INTEGERS, torch.bool)]
    dense += [torch.ones(0, 3), values[:, :0], torch.tensor(7), torch.ones(9).bool()]
    others = torch.nn.LazyBatchNorm1d(), torch.ones(2, device="meta"), values.to_sparse()
    for found, (lazy, meta, sparse) in (
        *env.all_gather((dense, others)),
        env.broadcast((dense, others)),
    ):
        for copy, sent in zip(found, dense, strict=True):
            assert (copy.tolist(), copy.dtype) == (sent.tolist(), sent.dtype)
            assert (copy.shape, vars(copy)) == (sent.shape, vars(sent))
        assert found[6].is_contiguous(memory_format=torch.channels_last)
        assert found[0].data_ptr() == found[1].data_ptr() != z.data_ptr()
        assert lazy.has_uninitialized_params() and lazy(torch.ones(2, 3)).shape == (2, 3)
        assert meta.is_meta and torch.equal(sparse.to_dense(), values)


def check_under_another_default_device():
    size = env.get_world_size()
    value = [1, 0.5, torch.tensor(1), torch.ones(2), torch.ones(2).int()]
    expected = repr([env.all_reduce(value), [value] * size, value])
    with torch.device("meta"):
        env.barrier()
        found = [env.all_reduce(value), env.all_gather(value), env.broadcast(value)]
        assert torch.ones(1).is_meta
    assert repr(found) == expected


def check_nothing_stays_alive():
    gc.disable()
    tracemalloc.start()
    try:
        for call in (env.all_gather, lambda obj: [env.broadcast(obj)]):
            sent = torch.ones(2**18)
            results = call([sent, bytes(2**20)])
            tensors = [sent, *(tensor for tensor, _ in results)]
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
            assert all(storage() is not None for storage in storages)
            del sent, results, tensors
            assert all(storage() is None for storage in storages)
        assert tracemalloc.get_traced_memory()[0] < 2**19
    finally:
        tracemalloc.stop()
        gc.enable()


def check_objects():
    check_results_are_new()
    check_every_kind_of_tensor()
    check_under_another_default_device()
    check_nothing_stays_alive()


def test_objects_alone_with_no_group():
    check_objects()
    with pytest.raises(ConfigError, match="rank 0's object cannot be pickled"):
        env.all_gather(threading.Lock())


@pytest.mark.life
@pytest.mark.distributed(world_size=2)
def test_objects_on_two_ranks():
    check_objects()


def test_a_world_of_one_does_not_import_torch(processes):
    source = """
        import sys, mlenv
        print(mlenv.all_reduce(1), mlenv.all_gather(range(2)), mlenv.broadcast(3))
        print("torch" in sys.modules)
    """
    assert processes.python(source).succeeds() == "1 [range(0, 2)] 3\nFalse\n"


@pytest.mark.distributed(world_size=2)
def test_in_compiled_code_a_call_is_a_silent_graph_break():
    def step(x):
        total = env.all_reduce({"x": x * 2, "count": 1})
        env.barrier()
        highest = env.all_reduce(total["x"] + total["count"], op="max")
        return env.broadcast(highest + x, 1) * env.all_gather(x)[1]

    graphs = []
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # for torch's own warnings
    with warnings.catch_warnings(), mock.patch.object(logging.Logger, "handle") as logged:
        warnings.simplefilter("error")
        for number in range(12):  # more than torch allows recompilations
            x = torch.tensor([number + env.get_rank()])
            assert compiled(x).tolist() == [(5 * number + 5) * (number + 1)]
        for count in range(12):
            value = dict.fromkeys(range(count), torch.ones(1))
            assert len(torch.compile(env.all_reduce, backend="eager")(value)) == count
    assert [call for call in logged.call_args_list if call[0][0].levelno >= logging.WARNING] == []
    assert len(graphs) == 4
    with pytest.raises(ConfigError, match=r"all_reduce\(\) at \S*test_values.py:.*op='avg'"):
        torch.compile(lambda x: env.all_reduce(x + 1, "avg"), backend="eager")(x)


@pytest.mark.distributed(world_size=2)
@pytest.mark.filterwarnings("error:Dynamo")
def test_master_first_keeps_its_order_in_compiled_code(tmp_path):
    made = tmp_path / "made"

    @torch.compiler.disable
    def was_there():
        found = made.exists()
        made.touch()
        return found

    def step(x):
        with env.master_first():
            return x + was_there()

    assert torch.compile(step, backend="eager")(torch.zeros(1)).item() == env.get_rank()


@contextlib.contextmanager
def collectives():
    """Note the bytes that this rank puts into each of torch's collectives."""
    sizes = []

    def noting(name, position):
        real = getattr(dist, name)

        def collective(*args, **kwargs):
            sent = args[position]
            sizes.append(sent.nbytes if torch.is_tensor(sent) else len(pickle.dumps(sent)))
            return real(*args, **kwargs)

        return collective

    positions = {"all_reduce": 0, "all_gather": 1, "broadcast_object_list": 0}
    with mock.patch.multiple(dist, **{name: noting(name, n) for name, n in positions.items()}):
        yield sizes


@pytest.mark.distributed(world_size=2)
def test_little_is_sent():
    for size in (1, 20):
        with collectives() as sizes:
            env.all_reduce({n: [n / 2, n, torch.tensor(n)] for n in range(size)})
            assert len(sizes) == 2
            env.all_reduce({n: [n / 2, torch.ones(2)] for n in range(size)})
            assert len(sizes) == 5

    big = torch.arange(1e6).view(1000, 1000)
    row = torch.nn.Parameter(big[1])
    row.note = "kept"
    with collectives() as sizes:
        gathered = env.all_gather([big[0], (row, big[:, 2]), row])
        assert torch.equal(env.broadcast(big[3], 1), big[3])
    assert 12_000 < sum(sizes) < 50_000 and row.data_ptr() == big[1].data_ptr()
    for first, (second, column), again in gathered:
        assert all(map(torch.equal, (first, second, column), (big[0], big[1], big[:, 2])))
        assert (type(second), second.note, second is again) == (torch.nn.Parameter, "kept", True)
    with torch.inference_mode():
        inferred = big + 1
        views = [inferred[1]]
        assert torch.equal(env.broadcast(views)[0], inferred[1])
    views += [big.to(torch.cfloat).conj()[1], (big * row)[1], big[1, :1].expand(5), big[1, 1]]
    views += [inferred[2], big[:2].to_sparse()]
    for sent, found in zip(views, env.broadcast(views), strict=True):
        assert torch.equal(found.to_dense(), sent.to_dense())
        assert found.requires_grad == sent.requires_grad
    whole, tied = env.broadcast([big, big[0]])
    assert whole.data_ptr() == tied.data_ptr()


@contextlib.contextmanager
def one_of(world_size):
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_a_ranks_work_does_not_grow_with_the_world():
    metrics = {
        f"metric {n}": [n / 4, n, torch.tensor(1.0), torch.ones(2)][n % 4] for n in range(20)
    }

    def work(size):
        """The other ranks are made up, and hold the same values."""
        sent = []
        adding = lambda tensor, *_, **__: sent.append(tensor.mul_(size).nbytes)  # noqa: E731
        with one_of(size), mock.patch.object(dist, "all_reduce", adding):
            assert env.all_reduce(metrics)["metric 5"] == 5 * size
            with cProfile.Profile() as profile:
                env.all_reduce(metrics)
        return sum(entry.callcount for entry in profile.getstats()), sent

    (few_calls, few_bytes), (many_calls, many_bytes) = work(8), work(8192)
    assert many_calls < 1.1 * few_calls and many_bytes == few_bytes


def test_a_barrier_on_nccl_uses_the_ranks_device_in_any_thread(monkeypatch):
    """Stands in for a machine on which a new thread's current GPU is 0."""
    calls = []
    with one_of(4), env.init(device="cuda:3"):
        monkeypatch.setattr(dist, "get_backend_config", lambda group=None: "cuda:nccl")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(dist, "barrier", lambda *_, device_ids: calls.append(device_ids))
        thread = threading.Thread(target=env.barrier)
        thread.start()
        thread.join(60)
        monkeypatch.undo()
    assert calls == [[3]]


@pytest.mark.parametrize(("rank", "local_rank", "ran"), [(0, 0, "mlp"), (2, 0, "l"), (3, 1, "")])
def test_only_on_a_master(capsys, rank, local_rank, ran):
    env.set_dist(rank, local_rank, 4, 2)
    env.master_only()(print)("m", end="")
    env.master_only(local=True)(print)("l", end="")
    env.print_master("p", end="")
    assert capsys.readouterr().out == ran


@pytest.mark.gpu
def test_on_a_group_that_is_nccl_only():
    from mlenv.values.transport import Peers

    with env.init("nccl") as ctx:
        peers = Peers("test", None)
        assert peers.device() == ctx.device
        assert env.all_reduce(torch.ones(2, device=ctx.device)).device == ctx.device
