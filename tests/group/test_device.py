import pytest
import torch
from support import PROBE, TRAIN, captured, reports

from mlenv import ConfigError, env
from mlenv.fields import LOCAL_RANK, LOCAL_WORLD_SIZE
from mlenv.group import device
from mlenv.launchers import in_order
from mlenv.launchers.base import Launcher
from mlenv.values import Environment, Values, known


def choose(local_rank, local_size, visible, launcher, **environ):
    fields = {LOCAL_RANK: local_rank, LOCAL_WORLD_SIZE: local_size}
    values = Values(
        *(known(f, number, "test") for f, number in fields.items() if number is not None)
    )
    named = next((each for each in in_order() if each.name == launcher), Launcher())
    return device.choose_index(values, visible, named, Environment(environ))


@pytest.mark.parametrize(
    ("local_rank", "local_size", "visible", "launcher", "environ", "index"),
    [
        (0, 1, 8, "none", {}, 0),
        (3, 4, 4, "torchrun", {}, 3),
        (2, None, 4, "env", {}, 2),
        (3, 4, 1, "slurm", {}, 0),
        (3, 4, 1, "slurm", {"SLURM_GPUS_ON_NODE": "4"}, 0),
        (3, 4, 1, "slurm", {"SLURM_GPUS_ON_NODE": "1", "SLURM_GPUS_PER_TASK": "1"}, 0),
        (3, 4, 1, "openmpi", {"CUDA_VISIBLE_DEVICES": "3"}, 0),
        (0, 4, 1, "torchrun", {"CUDA_VISIBLE_DEVICES": "3"}, 0),  # --virtual-local-rank
    ],
)
def test_choice(local_rank, local_size, visible, launcher, environ, index):
    assert choose(local_rank, local_size, visible, launcher, **environ) == index


@pytest.mark.parametrize(
    ("local_rank", "local_size", "visible", "launcher", "environ", "message"),
    [
        (6, 8, 4, "env", {}, "LOCAL_RANK=6 .* 4 visible"),
        (0, 8, 4, "slurm", {}, "LOCAL_WORLD_SIZE=8 .* 4 visible"),
        (1, 2, 1, "torchrun", {"CUDA_VISIBLE_DEVICES": "0"}, "LOCAL_RANK=1 .* 1 visible"),
        (1, 2, 1, "openmpi", {}, "LOCAL_RANK=1 .* 1 visible"),
        (1, 2, 1, "slurm", {"SLURM_GPUS_ON_NODE": "1"}, "LOCAL_RANK=1 .* 1 visible"),
        (None, None, 4, "env", {}, "Set LOCAL_RANK"),
    ],
)
def test_refusal(local_rank, local_size, visible, launcher, environ, message):
    with pytest.raises(ConfigError, match=message):
        choose(local_rank, local_size, visible, launcher, **environ)


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Only torch's count is faked, which is enough for everything short of using the device."""

    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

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
    ("backend", "wanted", "placement"),
    [
        (None, None, ("cuda", None, "nccl", "cpu:gloo,cuda:nccl")),
        (None, "cuda:1", ("cuda", 1, "nccl", "cpu:gloo,cuda:nccl")),
        (None, "cpu", ("cpu", None, "gloo", "gloo")),
        ("gloo", None, ("cpu", None, "gloo", "gloo")),
        ("GLOO", 1, ("cuda", 1, "gloo", "gloo")),
    ],
)
def test_the_backend_follows_the_device(pretend_gpus, backend, wanted, placement):
    pretend_gpus(2)
    assert device.place(backend, wanted) == device.Placement(*placement)


@pytest.mark.gpu
def test_one_rank_trains_on_nccl(processes):
    assert "(none, nccl)" in processes.start("python", TRAIN).succeeds()


@pytest.mark.gpu
def test_cpu_tensors_work_in_a_gpu_job():
    with env.init() as ctx:
        assert (ctx.device.type, ctx.backend) == ("cuda", "nccl")
        for tensor in (torch.ones(1), torch.ones(1, device=ctx.device)):
            torch.distributed.all_reduce(tensor)
            assert tensor.item() == 1


@pytest.mark.gpu
def test_two_ranks_are_refused_on_one_gpu(processes):
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0"}
    torchrun = processes.start("torchrun", "--nproc-per-node=2", PROBE, variables=one_gpu)
    assert "1 visible GPU" in torchrun.fails()
    port = env.get_random_port()
    for process in [processes.rank(PROBE, rank, 2, port, **one_gpu) for rank in (0, 1)]:
        assert "Ranks 0 and 1" in process.fails()
        assert not reports(process.output)
