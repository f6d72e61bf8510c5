import os

import pytest
from support import capture, captured

from mlenv import ConfigError, env
from mlenv.detection import in_order
from mlenv.testing import fake_launcher
from mlenv.testing.fakes import isolated

NAMES = [launcher.name for launcher in in_order() if launcher.name not in ("pbs", "lsf")]
# They name the job or the meeting place, which differ from run to run.
INCIDENTAL = ("_ID", "MASTER_", "NAMESPACE")


@pytest.mark.parametrize(
    ("name", "captured_as"),
    [
        ("slurm", "srun-ntasks-per-node"),
        ("slurm", "srun-single"),
        ("torchrun", "torchrun-static"),
        ("torchrun", "torchrun-standalone"),
        ("openmpi", "openmpi4-one-host"),
        ("openmpi", "openmpi4-multi-host"),
        ("hydra", "hydra-one-host"),
        ("hydra", "hydra-multi-host"),
    ],
)
def test_a_fake_sets_what_the_real_launcher_did(name, captured_as):
    for process in capture(captured_as):
        real = process["env"]
        job = {field: process["expect"][field] for field in ("rank", "world_size", "num_nodes")}
        with fake_launcher(name, **job) as variables:
            assert variables.keys() <= real.keys()
            for variable, text in variables.items():
                assert text == real[variable] or any(word in variable for word in INCIDENTAL)


@pytest.mark.parametrize("name", NAMES)
def test_every_launcher_can_be_faked_and_leaves_no_trace(name):
    env.set_dist(0, 0, 9, 9, "mine", 99)
    before = dict(os.environ), env.topology()
    for rank in range(3):
        with fake_launcher(name, rank=rank, world_size=3):
            topology = env.topology()
            assert (topology.launcher, topology.rank, topology.world_size) == (name, rank, 3)
            env.set_rank(0)
    assert (dict(os.environ), env.topology()) == before


@pytest.mark.parametrize(("world_size", "local"), [(8, (1, 4)), (7, (1, 3))])
def test_ranks_fill_the_nodes_in_order(world_size, local):
    with fake_launcher("slurm", rank=5, world_size=world_size, num_nodes=2):
        assert (env.get_local_rank(), env.get_local_world_size()) == local
        assert (env.get_node_rank(), env.get_master_addr()) == (1, "node01")


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("slum", {}),
        ("slurm", {"rank": 2, "world_size": 2}),
        ("slurm", {"world_size": 2, "num_nodes": 3}),
        ("sagemaker", {"world_size": 4, "num_nodes": 2}),
    ],
)
def test_an_impossible_job_is_refused(name, job):
    with pytest.raises(ConfigError, match=r"test_fakes.py:\d+"), fake_launcher(name, **job):
        pass


@pytest.mark.parametrize("real", ["srun-gpus-per-task", "srun-torchrun", "sbatch-openmpi4"])
def test_nothing_of_a_real_job_leaks_in(real):
    os.environ.update(captured(real, 1))
    before = dict(os.environ)
    with fake_launcher("slurm") as variables:
        launchers = ("SLURM", "TORCHELASTIC", "ROLE_RANK", "OMPI_", "PMI")
        assert {name for name in os.environ if name.startswith(launchers)} == variables.keys()
    assert dict(os.environ) == before


def test_a_clean_registry_keeps_registrations_and_assignments_apart():
    outer = env.declare("OUTER", int, default=0)
    outer.set(1)
    for variable in ("A", "B"):
        with isolated({}):
            env.register_launcher("mine", rank=variable)
            env.declare("INNER", int).set(2)
            assert outer.get() == 0
    assert (outer.get(), env.resolve({"B": "1"}).rank) == (1, 0)
    assert "INNER" not in env.explain() + str(os.environ)
