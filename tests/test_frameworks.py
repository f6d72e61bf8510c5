"""mlenv inside other frameworks' workers, each started as its own documentation says."""

from pathlib import Path

import pytest
from support import PYTHON, free_port

PROGRAMS = Path(__file__).with_name("frameworks")

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def checker(isolated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))


def assert_checked(output, launcher):
    assert all(f"CHECKED {rank} of 2 {launcher}" in output for rank in (0, 1)), output


FABRIC = PROGRAMS / "in_fabric.py"


@pytest.mark.parametrize(
    ("command", "strategy", "launcher"),
    [
        ((PYTHON,), "ddp", "lightning"),
        ((PYTHON,), "ddp_spawn", ""),
        (("mlenv", "run", "-n", 2), "ddp", "mlenv"),
    ],
    ids=["own-launcher", "spawn", "under-mlenv-run"],
)
def test_lightning_fabric(processes, command, strategy, launcher):
    assert_checked(processes.start(*command, FABRIC, strategy).succeeds(), launcher)


ACCELERATE = PROGRAMS / "in_accelerate.py"


def test_accelerate_launch(processes):
    # Its torchrun path is behind --multi_gpu, and falls back on the CPU.
    options = ("--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}")
    job = processes.start("accelerate", "launch", *options, ACCELERATE)
    assert_checked(job.succeeds(), "torchrun")


@pytest.mark.cluster
def test_accelerate_takes_up_mlenvs_world_under_srun(cluster):
    job = cluster("login", "srun", "-N2", "-n2", PYTHON, ACCELERATE, "first")
    assert_checked(job.succeeds(), "slurm")


SUBMITIT = PROGRAMS / "in_submitit.py"


def test_submitits_local_executor(processes):
    assert_checked(processes.start(PYTHON, SUBMITIT, "local").succeeds(), "submitit")


@pytest.mark.cluster
def test_submitit_on_the_cluster(cluster):
    assert_checked(cluster("login", PYTHON, SUBMITIT, "slurm").succeeds(), "slurm")


@pytest.mark.cluster
def test_ray_train(cluster, tmp_path):
    """On a host of the cluster, which has no route out: Ray would probe for a cloud's services."""
    program = PROGRAMS / "in_ray.py"
    variables = {"RAY_USAGE_STATS_ENABLED": 0}
    cluster("node01", PYTHON, program, variables=variables).succeeds(300)
    assert_checked((tmp_path / "checked").read_text(), "env")


def test_deepspeeds_launcher(processes):
    program = PROGRAMS / "in_deepspeed.py"
    options = (
        "--num_accelerators=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    )
    job = processes.start("deepspeed", *options, program, variables={"DS_ACCELERATOR": "cpu"})
    assert_checked(job.succeeds(), "deepspeed")


@pytest.mark.parametrize("launcher", ["torchrun", "mlenv"])
def test_torchft(processes, launcher):
    address = f"127.0.0.1:{free_port()}"
    processes.start("torchft_lighthouse", "--min_replicas=2", f"--bind={address}")

    def start(replica):
        torchrun = (PYTHON, "-m", "torch.distributed.run", f"--master-port={free_port()}")
        command = torchrun if launcher == "torchrun" else ("mlenv", "run")
        words = (*command, "--nproc-per-node=2", PROGRAMS / "in_torchft.py", replica)
        return processes.start(*words, variables={"TORCHFT_LIGHTHOUSE": f"http://{address}"})

    for job in [start(0), start(1)]:
        assert_checked(job.succeeds(), launcher)
