import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import PROBE, PYTHON, WARM_PYTHON, captured, free_port, reports

from mlenv import ConfigError, env
from mlenv.core.fields import LOCAL_RANK, LOCAL_WORLD_SIZE
from mlenv.core.values import Environment, Values, known
from mlenv.detection import in_order
from mlenv.detection.base import Launcher
from mlenv.runtime import device


def choose(local_rank, local_size, visible, launcher, place=0, is_compared=True, **environ):
    fields = {LOCAL_RANK: local_rank, LOCAL_WORLD_SIZE: local_size}
    values = Values(
        *(known(f, number, "test") for f, number in fields.items() if number is not None)
    )
    named = next((each for each in in_order() if each.name == launcher), Launcher())
    return device.choose_index(
        values, visible, named, Environment(environ), place, is_compared=is_compared
    )


@pytest.mark.parametrize(
    ("local_rank", "local_size", "visible", "launcher", "environ", "index"),
    [
        (0, 1, 8, "none", {}, 0),
        (3, 4, 4, "torchrun", {}, 3),
        (2, None, 4, "env", {}, 2),
        (3, 4, 1, "slurm", {}, 0),
        (3, 4, 1, "slurm", {"SLURM_GPUS_ON_NODE": "4"}, 0),
        (3, 4, 1, "slurm", {"SLURM_GPUS_ON_NODE": "1", "SLURM_GPUS_PER_TASK": "1"}, 0),
        (3, 4, 2, "slurm", {"SLURMD_TRES_BIND": "gpu:per_task:2"}, 0),
        (1, 2, 2, "slurm", {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=2"}, 0),
        (1, 2, 2, "slurm", {"SLURM_TRES_PER_TASK": "cpu=2"}, 1),
        (1, 2, 2, "slurm", {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, 1),
        (2, 3, 2, "slurm", {"SLURM_GPU_BIND": "verbose,mask_gpu:0x3,0xc,0x30"}, 0),
        (3, 4, 2, "slurm", {"SLURMD_TRES_BIND": "gpu:mask_gpu:0x3*2,0xc*2", "place": 1}, 1),
        (7, 8, 4, "slurm", {"SLURM_GPUS_ON_NODE": "8", "place": 3}, 3),
        (3, 4, 1, "openmpi", {"CUDA_VISIBLE_DEVICES": "3"}, 0),
        (0, 4, 1, "torchrun", {"CUDA_VISIBLE_DEVICES": "3"}, 0),  # --virtual-local-rank
        (1, 2, 1, "torchrun", {"CUDA_VISIBLE_DEVICES": "1", "is_compared": False}, 0),
    ],
)
def test_choice(local_rank, local_size, visible, launcher, environ, index):
    assert choose(local_rank, local_size, visible, launcher, **environ) == index


@pytest.mark.parametrize(
    ("local_rank", "local_size", "visible", "launcher", "environ", "message"),
    [
        (6, 8, 4, "env", {}, "LOCAL_RANK=6 .* 4 visible"),
        (0, 8, 4, "slurm", {}, "LOCAL_WORLD_SIZE=8 .* 4 visible"),
        (1, 2, 1, "torchrun", {}, "LOCAL_RANK=1 .* 1 visible"),
        (1, 2, 1, "torchrun", {"CUDA_VISIBLE_DEVICES": "0", "is_compared": False}, "1 visible"),
        (1, 2, 1, "openmpi", {}, "LOCAL_RANK=1 .* 1 visible"),
        (1, 2, 1, "slurm", {"SLURM_GPUS_ON_NODE": "1"}, "LOCAL_RANK=1 .* 1 visible"),
        (
            1,
            2,
            1,
            "slurm",
            {"SLURM_GPUS_ON_NODE": "1", "SLURM_TRES_PER_TASK": "cpu=2"},
            "1 visible",
        ),
        (2, 3, 2, "slurm", {"SLURM_TRES_BIND": "gres/gpu:closest", "place": 2}, "2 visible"),
        (None, None, 4, "env", {}, "Set LOCAL_RANK"),
    ],
)
def test_refusal(local_rank, local_size, visible, launcher, environ, message):
    with pytest.raises(ConfigError, match=message):
        choose(local_rank, local_size, visible, launcher, **environ)


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Only torch's count and backends are faked: enough for all short of using the device."""

    def pretend(count, backends=("gloo", "nccl", "fake")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(dist, "is_backend_available", lambda name: name in backends)

    return pretend


@pytest.mark.parametrize(
    ("name", "visible", "expected"), [("srun-gpus-per-node", 2, 1), ("srun-gpus-per-task", 1, 0)]
)
def test_get_device_under_slurm(pretend_gpus, monkeypatch, name, visible, expected):
    pretend_gpus(visible)
    for variable, text in captured(name, 3).items():
        monkeypatch.setenv(variable, text)
    assert env.get_device() == torch.device("cuda", expected)


@pytest.mark.parametrize(
    ("backend", "wanted", "choice"),
    [
        (None, None, ("cuda", None, "nccl", "nccl")),
        (None, "cuda:1", ("cuda", 1, "nccl", "nccl")),
        ("cpu:gloo,cuda:nccl", None, ("cuda", None, "nccl", "cpu:gloo,cuda:nccl")),
        (None, "cpu", ("cpu", None, "gloo", "gloo")),
        ("gloo", None, ("cpu", None, "gloo", "gloo")),
        ("GLOO", 1, ("cuda", 1, "gloo", "gloo")),
    ],
)
def test_the_backend_follows_the_device(pretend_gpus, backend, wanted, choice):
    pretend_gpus(2)
    assert device.choose(backend, wanted) == device.DeviceChoice(*choice)


def test_cuda_without_nccl_uses_gloo(pretend_gpus):
    pretend_gpus(1, backends=["gloo"])
    assert device.choose(None, None) == device.DeviceChoice("cuda", None, "gloo", "gloo")


@pytest.fixture
def plugin(monkeypatch):
    """Stands in for a device plugin: a module, and the name of its default backend."""

    def install(backend, **functions):
        monkeypatch.setitem(dist.Backend.default_device_backend_map, "hpu", backend)
        monkeypatch.setattr(torch, "hpu", SimpleNamespace(**functions), raising=False)

    return install


@pytest.mark.parametrize("backend", ["fake", "not-built"])
def test_a_device_without_a_backend_serves_only_a_lone_process(plugin, backend):
    plugin(backend, is_available=lambda: True)
    with env.init() as ctx:
        assert (ctx.device.type, ctx.backend) == ("hpu", "gloo")
    env.set_dist(0, 0, 2, 2, "127.0.0.1", free_port())
    with pytest.raises(ConfigError, match="no working backend for hpu"):
        env.init()


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_mps_serves_only_a_lone_process(monkeypatch, backend):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True, raising=False)
    assert env.get_device() == torch.device("cpu")
    with env.init(backend, device="mps") as ctx:
        assert (ctx.device.type, ctx.backend) == ("mps", "gloo")
    env.set_dist(0, 0, 2, 2, "127.0.0.1", free_port())
    with pytest.raises(ConfigError, match=r"device='mps' .* only in a world of one"):
        env.init(backend, device="mps")


def test_a_device_that_cannot_say_whether_it_is_there_is_used_only_on_request(plugin):
    plugin("fake")
    with env.init() as ctx:
        assert ctx.device.type == "cpu"
    with env.init(device="hpu") as ctx:
        assert ctx.device.type == "hpu"


def test_only_a_gpu_is_asked_for_its_properties(plugin):
    plugin("hccl", device_count=lambda: 2, get_device_properties=pytest.fail)
    choice = device.DeviceChoice("hpu", None, "hccl", "hccl")
    assert choice.unshared_gpu(torch.device("hpu", 1), Launcher()) == ""


def test_gloo_does_not_touch_cuda(monkeypatch):
    for name in ("is_available", "device_count", "set_device", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(name))
    monkeypatch.setenv("SM_HOSTS", '["a"]')
    monkeypatch.setenv("SM_CURRENT_HOST", "a")
    with env.init("gloo"):
        assert (env.get_device(), device.of_existing_group()[0]) == (torch.device("cpu"),) * 2


@pytest.mark.parametrize(
    ("is_started", "current", "in_use", "index"),
    [(False, 0, None, 2), (True, 0, 2, 2), (True, 0, 0, 0), (True, 0, None, 0), (True, 3, 2, 3)],
)
def test_an_adopted_groups_gpu(pretend_gpus, monkeypatch, is_started, current, in_use, index):
    pretend_gpus(4)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_started)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: int(gpu == in_use))
    assert device.of_existing_group(local_rank=2)[0] == torch.device("cuda", index)


AMD, REAL = "58580000-0000-0000-0000-000000000000", "5eed1234-9abc-def1-2345-6789abcdef12"


@pytest.mark.parametrize(
    ("visible", "identity"),
    [
        ([(REAL, None)], REAL),
        ([(AMD, None)], ""),
        ([(AMD, 3), (AMD, 4)], "at PCI 0:3:0"),
        ([(REAL, 3), (REAL, 3)], ""),
    ],
)
def test_a_gpu_has_an_identity_only_where_that_is_certain(
    pretend_gpus, monkeypatch, visible, identity
):
    pretend_gpus(len(visible))
    gpus = [
        SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)
        for uuid, bus in visible
    ]
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    assert device.physical_id(torch.device("cuda", 0)) == identity


PROGRAMS = Path(__file__).with_name("programs")
PRETEND_DEVICES = PROGRAMS / "pretend_devices.py"


PRETEND_NCCL, ON_NCCL = PROGRAMS / "pretend_nccl.py", PROGRAMS / "on_nccl.py"
BINDS = torch.__version__ >= "2.15"


@pytest.mark.parametrize(("wanted", "index"), [("cuda", "{rank}"), ("cuda:{last}", "{last}")])
def test_torch_is_asked_for_plain_nccl_on_the_ranks_gpu(processes, wanted, index):
    port = free_port()
    places = [{"rank": rank, "last": 3 - rank} for rank in (0, 1)]
    ranks = [
        processes.rank(PRETEND_NCCL, rank, 2, port, ON_NCCL, "asked", wanted.format(**place))
        for rank, place in enumerate(places)
    ]
    for process, place in zip(ranks, places, strict=True):
        bound = f"cuda:{index.format(**place)}" if BINDS else None
        assert process.succeeds() == f"backend=nccl timeout=None device_id={bound}\n"


def test_gpus_that_cannot_reach_each_other_fail_in_init(processes):
    for process in processes.ranks(PRETEND_NCCL, 2, ON_NCCL, "cut-off", MLENV_RENDEZVOUS_TIMEOUT=5):
        assert re.search("for nccl to connect ranks 0-1.* NCCL_SOCKET_IFNAME", process.fails())


@pytest.mark.parametrize("roll_call", [1, 0])
def test_values_and_stopping_need_no_cpu_backend(processes, roll_call):
    for process in processes.ranks(PRETEND_NCCL, 2, ON_NCCL, "values", MLENV_ROLL_CALL=roll_call):
        assert process.succeeds() == "enough on rank 1\n"


def test_the_context_has_the_groups_numbers_after_any_init_method(processes):
    ranks = processes.ranks(PROGRAMS / "own_init_method.py", 2)
    assert [process.succeeds() for process in ranks] == ["1 1 1 False\n", "0 0 0 True\n"]


@pytest.mark.parametrize("has_uuid", [True, False])
@pytest.mark.parametrize("gpu", ["$((LOCAL_RANK + 4))", "0"], ids=["own", "shared"])
def test_a_wrapper_may_show_each_rank_its_own_gpu(processes, gpu, has_uuid):
    wrapper = f"CUDA_VISIBLE_DEVICES={gpu} exec {WARM_PYTHON} {PRETEND_DEVICES}"
    command = ("mlenv", "run", "-n2", "--no-python", "sh", "-c", wrapper)
    job = processes.start(*command, variables={"NO_UUID": "" if has_uuid else "1"})
    if gpu == "0":
        assert "Ranks 0 and 1" in job.fails() and "both use GPU" in job.output
    else:
        assert sorted(job.succeeds().splitlines()) == ["0 4", "1 5"]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("-n2 --gpus-per-task=2", "02"),
        ("-n4 --gpus-per-node=4 --gpu-bind=mask_gpu:0x3,0xc", "0213"),
        ("-n3 --gpus-per-node=4", "012"),
    ],
)
def test_slurms_bindings_give_each_rank_a_gpu_of_its_own(cluster, options, gpus):
    output = cluster(
        "login", "srun", "-Q", "-N1", *options.split(), WARM_PYTHON, PRETEND_DEVICES
    ).succeeds()
    assert sorted(output.splitlines()) == [f"{rank} {gpu}" for rank, gpu in enumerate(gpus)]


@pytest.mark.gpu
def test_a_gpu_job_gets_plain_nccl():
    with env.init() as ctx:
        assert (ctx.device.type, ctx.backend, dist.get_backend()) == ("cuda", "nccl", "nccl")


@pytest.mark.gpu
def test_cpu_tensors_work_on_request():
    with env.init("cpu:gloo,cuda:nccl") as ctx:
        for tensor in (torch.ones(1), torch.ones(1, device=ctx.device)):
            dist.all_reduce(tensor)
            assert tensor.item() == 1


@pytest.mark.gpu
def test_nccl_takes_the_gpu_that_was_asked_for():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with env.init(device=last):
        tensor = torch.ones(1, device=last)
        dist.all_reduce(tensor)
        assert tensor.item() == 1
        assert dist.group.WORLD.bound_device_id == (last if BINDS else None)


@pytest.mark.gpu
def test_two_ranks_are_refused_on_one_gpu(processes):
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0"}
    torchrun = (PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    assert "both use GPU" in processes.start(*torchrun, PROBE, variables=one_gpu).fails()
    port = free_port()
    for process in [
        processes.rank(PROBE, rank, 2, port, python=PYTHON, **one_gpu) for rank in (0, 1)
    ]:
        assert "Ranks 0 and 1" in process.fails()
        assert not reports(process.output)
