import contextlib
import dataclasses
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import WARM_PYTHON, captured
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlenv import ConfigError, NotSetError, env

PROGRAMS = Path(__file__).with_name("programs")


def test_a_lone_process_gets_a_real_group_and_exports_nothing():
    before = dict(os.environ)
    with env.init(timeout=timedelta(seconds=5), rendezvous_timeout=5) as ctx:
        assert (ctx.rank, ctx.world_size, ctx.is_master, ctx.is_distributed) == (0, 1, True, False)
        assert (ctx.device, ctx.backend, env.get_device()) == (
            torch.device("cpu"),
            "gloo",
            ctx.device,
        )
        assert env.is_initialized() and dict(os.environ) == before
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
        with pytest.raises(dataclasses.FrozenInstanceError):
            ctx.rank = 1
    assert not (env.is_initialized() or dist.is_initialized())


def test_only_the_init_that_made_the_group_destroys_it():
    ctx = env.init()
    with env.init("gloo", device="cpu") as again:
        assert again is ctx
    assert dist.is_initialized()
    env.shutdown()
    with pytest.raises(KeyError), env.init():
        with env.init(), ctx:
            pass
        assert dist.is_initialized()
        raise KeyError
    assert not dist.is_initialized()
    assert env.init() is not ctx


def test_a_later_init_does_not_take_the_block_from_the_first():
    def library():
        context = env.init()
        with context:
            pass

    ctx = env.init()
    library()
    with contextlib.ExitStack() as stack:
        stack.enter_context((lambda: env.init())())
    with (
        contextlib.nullcontext(),
        env.init(),
    ):
        pass
    assert dist.is_initialized()
    env.init()
    with ctx:  # this may be the later one's
        pass
    assert dist.is_initialized()
    with ctx:
        with env.init():
            pass
        assert dist.is_initialized()
    assert not dist.is_initialized()


@pytest.mark.parametrize("change", [{"backend": "nccl"}, {"device": "cuda:0"}])
def test_a_second_init_cannot_change_its_mind(change):
    env.init()
    with pytest.raises(ConfigError, match=r"asks for .*test_init\.py:\d+"):
        env.init(**change)
    assert env.is_initialized()


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: 1} for name in ("rank", "world_size", "init_method", "store")),
        *({"timeout": time} for time in (0, -1, "5", True, float("nan"))),
        {"rendezvous_timeout": timedelta(0)},
        {"backend": "smoke-signals"},
        {"backend": "nccl"},
        {"device": "cuda"},
        {"device": "abacus"},
        {"require_distributed": True},
    ],
)
def test_bad_arguments_change_nothing(arguments):
    Path(".env").write_text("NCCL_DEBUG=INFO")
    before = dict(os.environ)
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        env.init(**arguments)
    assert dict(os.environ) == before and not dist.is_initialized()


@pytest.mark.parametrize("variable", ["MLENV_RENDEZVOUS_TIMEOUT", "MLENV_ROLL_CALL"])
def test_a_bad_setting_is_named(variable):
    Path(".env").write_text(f"{variable}=soon")
    with pytest.raises(ConfigError, match=rf"{variable}=soon \(from .env:1\)"):
        env.init()


@pytest.mark.parametrize("variables", [{}, {"MASTER_ADDR": "127.0.0.1"}])
def test_a_missing_endpoint_is_named(variables):
    os.environ.update(RANK="1", WORLD_SIZE="2", **variables)
    with pytest.raises(NotSetError, match="MASTER_PORT" if variables else "MASTER_ADDR"):
        env.init()


def test_the_registry_is_closed_while_initialized():
    with env.init():
        for action in (lambda: env.set_rank(0, override=True), env.reset, env.scoped().__enter__):
            with pytest.raises(ConfigError, match=r"shutdown\(\) first"):
                action()
    env.set_rank(0)


def test_the_jobs_keys_of_the_dotenv_file_are_exported_where_unset():
    Path(".env").write_text("NCCL_A=1\nGLOO_B=2\nTORCH_C=3\nSECRET=4")
    os.environ["GLOO_B"] = "mine"
    before = dict(os.environ)
    with env.init():
        assert dict(os.environ) == before | {"NCCL_A": "1", "TORCH_C": "3"}
    assert dict(os.environ) == before


def test_a_group_made_by_someone_else_rules_and_is_adopted():
    os.environ.update(captured("srun-block", 3))
    before = dict(os.environ)
    assert env.get_rank() == 3
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        assert (env.get_rank(), env.get_world_size(), env.get_local_rank_optional()) == (5, 8, None)
        with env.init() as ctx:
            assert (ctx.rank, ctx.world_size, os.environ["RANK"]) == (5, 8, "5")
        assert dist.is_initialized() and dict(os.environ) == before
    finally:
        dist.destroy_process_group()
    assert env.get_rank() == 3


@pytest.mark.parametrize("keep_old_group", [False, True])
def test_a_group_replaced_behind_our_back_is_noticed(keep_old_group):
    env.init()
    assert env.get_rank() == env.get_rank() == 0
    kept = dist.group.WORLD if keep_old_group else None
    dist.destroy_process_group()
    assert not env.is_initialized()
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        assert (env.get_rank(), env.get_world_size()) == (5, 8)
        env.shutdown()
        assert dist.group.WORLD not in (None, kept)
    finally:
        dist.destroy_process_group()


def test_a_group_replaced_while_ddp_holds_the_old_one(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    env.init()
    hook, model = sys.excepthook, torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    assert env.get_rank() == env.get_rank() == 0
    dist.destroy_process_group()
    os.environ.update(RANK="2", WORLD_SIZE="4")
    assert (env.get_rank(), env.get_world_size(), env.is_master()) == (2, 4, False)
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    sys.excepthook = hook
    try:
        assert (env.get_rank(), env.get_world_size(), env.is_master()) == (5, 8, False)
        assert model.process_group.rank() == 0
    finally:
        dist.destroy_process_group()


def test_helpers_need_no_group_alone_but_do_in_a_larger_world():
    on_master = env.master_only(lambda: "ran")
    env.barrier()
    with env.master_first(local=True):
        assert on_master() == "ran"
    env.set_dist(1, 1, 2, 2, None, None)
    assert on_master() is None
    for helper in (env.barrier, env.master_first().__enter__):
        with pytest.raises(NotSetError, match=r"init\(\) first"):
            helper()


@pytest.mark.usefixtures("finalising")
def test_a_larger_world_exports_orders_and_takes_back(processes):
    program = PROGRAMS / "exporting.py"
    for process in processes.ranks(program, 2):
        assert process.succeeds() == ""


def test_children_of_a_rank(processes):
    program = PROGRAMS / "with_children.py"
    torchrun = WARM_PYTHON, Path(sys.executable).with_name("torchrun")
    outputs = [process.succeeds() for process in processes.ranks(program, 2, *torchrun)]
    assert "torchrun 1" in outputs[0]


@pytest.mark.parametrize("opening", ["with", "if"])
@pytest.mark.usefixtures("finalising")
def test_an_exception_waits_for_nobody(processes, opening):
    program = PROGRAMS / "raising.py"
    failing, sleeping = processes.ranks(program, 2, opening)
    assert failing.wait(60) == 1 and "KeyError: 'mine'" in failing.output
    assert sleeping.popen.poll() is None


@pytest.mark.distributed(world_size=4)
def test_meshes_and_subgroups_leave_the_getters_alone():
    from torch.distributed.device_mesh import init_device_mesh

    before = env.topology()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    evens = dist.new_group([0, 2])
    total = torch.tensor([before.rank])
    dist.all_reduce(total, group=mesh.get_group("model"))
    assert total.item() == (1 if before.rank < 2 else 5)
    if before.rank % 2 == 0:
        dist.all_reduce(total, group=evens)
        assert total.item() == 6
        dist.destroy_process_group(evens)
    assert (env.topology(), env.get_rank(), env.is_initialized()) == (before, before.rank, True)
