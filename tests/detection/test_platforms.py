"""Launchers that cannot run here. The variables are written out from each one's documentation."""

import json
import os
import struct
import warnings
from pathlib import Path

import pytest
from support import captured

from mlenv import ConfigError, NotSetError, env
from mlenv.registry.state import state
from mlenv.testing import fake_launcher


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def vertex(pool, index):
    cluster = {
        "workerpool0": ["a:2222"],
        "workerpool1": ["b:2222", "c:2222"],
        "workerpool2": ["server:2222"],
        "workerpool3": ["evaluator:2222"],
    }
    return {
        "CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": {"type": pool, "index": index}})
    }


def aws(index):
    text = f"AWS_BATCH_JOB_NODE_INDEX={index} AWS_BATCH_JOB_ID=abc#{index} AWS_BATCH_JOB_ATTEMPT=2"
    text += " AWS_BATCH_JOB_NUM_NODES=3 AWS_BATCH_JOB_MAIN_NODE_INDEX=1"
    return variables(text + " AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=10.0.0.9" * (index != 1))


MASTER = variables("MASTER_ADDR=m MASTER_PORT=23456")
PALS = variables("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_NODEID=1 PALS_LOCAL_SIZE=2")
PBS = variables("PBS_JOBID=7[2].head PBS_NODEFILE=nodes")
JSRUN = variables(
    "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 "
    "JSM_NAMESPACE_LOCAL_SIZE=2 LSB_JOBID=7 LSB_DJOB_RANKFILE=ranks"
)
FLUX = variables(
    "FLUX_TASK_RANK=3 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=2 FLUX_JOB_ID=ƒ2Hz "
    "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9"
)
PYTORCHJOB = MASTER | variables(
    "RANK=1 WORLD_SIZE=8 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=4"
)
TRAINER = variables(
    "PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=m PET_MASTER_PORT=29500"
)
SAGEMAKER = {
    "SM_HOSTS": json.dumps(sorted(f"algo-{n}" for n in range(1, 11))),
    "SM_CURRENT_HOST": "algo-2",
    "SM_NUM_GPUS": "8",
}
HETEROGENEOUS = SAGEMAKER | {
    "SM_HOSTS": '["algo-1","algo-2","algo-3"]',
    "SM_DISTRIBUTION_INSTANCE_GROUPS": '["gpu"]',
    "SM_INSTANCE_GROUPS_DICT": '{"data":{"hosts":["algo-1"]},"gpu":{"hosts":["algo-3","algo-2"]}}',
}
SKYPILOT = variables("SKYPILOT_NODE_RANK=1 SKYPILOT_TASK_ID=t") | {
    "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2\n"
}
AZURE = variables("AZUREML_RUN_ID=run AZ_BATCH_MASTER_NODE=10.0.0.4:6000")
LIGHTNING = MASTER | variables("LOCAL_RANK=1 WORLD_SIZE=8")
OPENMPI = variables(
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)

# launcher, rank, world size, local rank, local world size, node rank, master
CASES = {
    "mvapich": (
        variables(
            "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 "
            "MV2_COMM_WORLD_LOCAL_SIZE=2 PMI_ID=3 PMI_PORT=h:1"
        ),
        ("mvapich", 3, 4, 1, 2, None, None),
    ),
    "mvapich-3": (
        variables(
            "MVP_COMM_WORLD_RANK=3 MVP_COMM_WORLD_SIZE=4 MVP_COMM_WORLD_LOCAL_RANK=1 "
            "MVP_COMM_WORLD_LOCAL_SIZE=2 PMI_ID=3 PMI_PORT=h:1"
        ),
        ("mvapich", 3, 4, 1, 2, None, None),
    ),
    "pals-on-some-nodes": (
        PALS | PBS | variables("PMI_SIZE=4 PALS_APINFO=apinfo"),
        ("pals", 3, 4, 1, 2, 1, "x3"),
    ),
    "pals-on-one-node": (
        PALS | PBS | variables("PALS_RANKID=1 PALS_NODEID=0 PMI_SIZE=2"),
        ("pals", 1, 2, 1, 2, 0, "127.0.0.1"),
    ),
    "sagemaker-toolkits-master": (
        SAGEMAKER | {"MASTER_ADDR": "algo-2"},
        ("sagemaker", 0, 10, 0, 1, 0, "algo-2"),
    ),
    "sagemaker-heterogeneous": (HETEROGENEOUS, ("sagemaker", 0, 2, 0, 1, 0, "algo-2")),
    "intel-mpi": (
        variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 I_MPI_MPIRUN=mpirun"),
        ("hydra", 3, 4, 1, 2, None, None),
    ),
    "pals-no-size": (PALS | PBS, ("pals", 3, None, 1, 2, 1, "x1")),
    "pals-users-size": (PALS | PBS | {"WORLD_SIZE": "4"}, ("pals", 3, 4, 1, 2, 1, "x1")),
    "pals-pmi": (PALS | PBS | variables("PMI_RANK=3 PMI_SIZE=4"), ("pals", 3, 4, 1, 2, 1, "x1")),
    "srun-on-cray": (PALS | captured("srun-block", 3), ("slurm", 3, 6, 1, 2, 1, "node01")),
    "jsrun": (JSRUN, ("jsrun", 3, 4, 1, 2, None, "x1")),
    "flux": (FLUX, ("flux", 3, 4, 1, None, None, None)),
    "flux-on-cray": (FLUX | PALS, ("flux", 3, 4, 1, 2, 1, None)),
    "flux-in-slurm": (captured("srun-block", 1) | FLUX, ("flux", 3, 4, 1, None, None, "node01")),
    "azureml": (
        AZURE | MASTER | variables("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1"),
        ("azureml", 3, 4, 1, None, 1, "m"),
    ),
    "azureml-mpi": (AZURE | OPENMPI, ("openmpi", 3, 4, 1, 2, None, "10.0.0.4")),
    "pytorchjob": (PYTORCHJOB, ("kubeflow", 1, 2, 0, 1, 1, "m")),
    "own-ranks-in-a-pod": (
        PYTORCHJOB | variables("RANK=5 LOCAL_RANK=1"),
        ("env", 5, 8, 1, None, None, "m"),
    ),
    "mpirun-in-a-pod": (PYTORCHJOB | OPENMPI, ("openmpi", 3, 4, 1, 2, None, "m")),
    "torchrun-in-a-pod": (
        PYTORCHJOB | captured("torchrun-static", 3),
        ("torchrun", 3, 4, 1, 2, 1, captured("torchrun-static", 3)["MASTER_ADDR"]),
    ),
    "trainer-v2": (TRAINER, ("kubeflow", 1, 2, 0, 1, 1, "m")),
    "indexed-job": (
        MASTER | variables("JOB_COMPLETION_INDEX=2 WORLD_SIZE=3"),
        ("kubernetes", 2, 3, 0, 1, 2, "m"),
    ),
    "sagemaker": (SAGEMAKER, ("sagemaker", 2, 10, 0, 1, 2, "algo-1")),
    "vertex-first": (vertex("workerpool0", 0), ("vertex", 0, 3, 0, 1, 0, "a")),
    "vertex-worker": (
        vertex("workerpool1", 1) | variables("RANK=2 WORLD_SIZE=3"),
        ("vertex", 2, 3, 0, 1, 2, "a"),
    ),
    "skypilot": (SKYPILOT, ("skypilot", 1, 2, 0, 1, 1, "10.0.0.1")),
    "aws-before-main": (aws(0), ("awsbatch", 1, 3, 0, 1, 1, "10.0.0.9")),
    "aws-main": (aws(1), ("awsbatch", 0, 3, 0, 1, 0, "this-host")),
    "aws-after-main": (aws(2), ("awsbatch", 2, 3, 0, 1, 2, "10.0.0.9")),
    "lightning-node-0": (LIGHTNING | {"NODE_RANK": "0"}, ("lightning", 1, 8, 1, None, 0, "m")),
    "lightning-unknown": (LIGHTNING | {"NODE_RANK": "1"}, ("lightning", None, 8, 1, None, 1, "m")),
    "lightning-implied": (LIGHTNING | {"NODE_RANK": "3"}, ("lightning", 7, 8, 1, 2, 3, "m")),
    "srun-with-lightnings-variables": (
        captured("srun-block", 3, NODE_RANK="1", LOCAL_RANK="1", WORLD_SIZE="6"),
        ("slurm", 3, 6, 1, 2, 1, "node01"),
    ),
    "lightning-inside-one-of-two-nodes": (
        SKYPILOT | LIGHTNING | variables("NODE_RANK=0 WORLD_SIZE=2 SKYPILOT_NODE_RANK=0"),
        ("lightning", 1, 2, 1, 2, 0, "m"),
    ),
    "pals-outside-pbs": (
        PALS | MASTER | variables("PMI_RANK=3 PMI_SIZE=4"),
        ("pals", 3, 4, 1, 2, 1, "m"),
    ),
    "deepspeed": (
        MASTER | variables("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1"),
        ("deepspeed", 3, 4, 1, 2, 1, "m"),
    ),
}


@pytest.fixture(autouse=True)
def host_files(isolated):
    Path("nodes").write_text("x1\nx1\nx2\nx2\n")
    Path("ranks").write_text("launch\nx1\nx1\nx2\nx2\n")
    # As pals.h lays it out: the ranks' table at 200, where rank 0 is on node 1, the nodes' at 300.
    header = struct.pack("iN" + "NNi" * 5, 5, 436, *[0] * 6, 12, 200, 4, 68, 300, 2, 0, 0, 0)
    nodes = struct.pack("i64si64s", 7, b"x2", 8, b"x3")
    Path("apinfo").write_bytes(header.ljust(200) + struct.pack("iii", 0, 0, 1).ljust(100) + nodes)


@pytest.mark.parametrize("name", CASES)
def test_identity(name):
    given, expected = CASES[name]
    t = env.resolve(given, "this-host")
    found = (t.launcher, t.rank, t.world_size, t.local_rank, t.local_world_size, t.node_rank)
    assert (*found, t.master_addr) == expected
    assert t.master_port < 32768 or "MASTER_PORT" in given if t.master_port else not t.master_addr
    if t.launcher != "env":
        forced = env.resolve(given | {"MLENV_LAUNCHER": t.launcher}, "this-host")
        assert (forced.rank, forced.launcher) == (t.rank, t.launcher)
    assert env.resolve(given | {"MLENV_LAUNCHER": "none"}).world_size == 1


def test_aws_batch_nodes_agree_on_job_port_and_attempt():
    assert len({env.resolve(aws(index)).master_port for index in range(3)}) == 1
    os.environ.update(aws(2))
    assert (env.get_job_id(), env.get_restart_count()) == ("abc", 1)


@pytest.mark.parametrize(
    "hint",
    [
        {"JOB_COMPLETION_INDEX": "3"},
        {"JOB_COMPLETION_INDEX": "3", "WORLD_SIZE": "1"},
        PBS,
        {"PBS_JOBID": "1", "PBS_NODEFILE": "absent"},
        {"LSB_JOBID": "7", "LSB_DJOB_RANKFILE": "ranks"},
        {"FLUX_JOB_ID": "ƒ2Hz", "FLUX_JOB_SIZE": "4"},
        {"AWS_BATCH_JOB_ID": "abc", "AWS_BATCH_JOB_ATTEMPT": "1"},
        {"PET_NNODES": "1:1"},
        AZURE,
        HETEROGENEOUS | {"SM_CURRENT_HOST": "algo-1"},
        vertex("workerpool2", 0),
    ],
)
def test_a_hint_leaves_a_world_of_one(hint):
    topology = env.resolve(hint)
    assert (topology.rank, topology.world_size) == (0, 1)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *((SAGEMAKER | {"SM_HOSTS": bad}, "SM_HOSTS") for bad in ("[algo-1", "{}", "[]", "[1]")),
        (SAGEMAKER | {"SM_HOSTS": "[" * 100_000}, "SM_HOSTS"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "algo-11"}, "SM_CURRENT_HOST=algo-11"),
        *(({"CLUSTER_SPEC": bad}, "CLUSTER_SPEC") for bad in ("{", "[]", "{}", '{"task":1}')),
        (HETEROGENEOUS | {"SM_INSTANCE_GROUPS_DICT": "[1]"}, "SM_INSTANCE_GROUPS_DICT"),
        (PALS | PBS | {"PALS_APINFO": "nodes"}, "PALS_APINFO=nodes"),
        (vertex("workerpool1", 2), "CLUSTER_SPEC"),
        *((PALS | PBS | {"PBS_NODEFILE": bad}, f"PBS_NODEFILE={bad}") for bad in ("absent", ".")),
        (JSRUN | {"LSB_DJOB_RANKFILE": "absent"}, "LSB_DJOB_RANKFILE=absent"),
        (SKYPILOT | {"SKYPILOT_NODE_IPS": "a/b c"}, "SKYPILOT_NODE_IPS"),
        (aws(0) | {"AWS_BATCH_JOB_MAIN_NODE_INDEX": "x"}, "MAIN_NODE_INDEX=x"),
        (LIGHTNING | {"NODE_RANK": "x"}, "NODE_RANK=x"),
    ],
)
def test_malformed_input_is_named(given, words):
    with pytest.raises(ConfigError, match=words):
        env.resolve(given)


def test_a_bad_host_file_breaks_only_the_master():
    os.environ.update(JSRUN, LSB_DJOB_RANKFILE="absent")
    assert env.get_rank() == 3
    os.environ["MASTER_ADDR"] = "m"
    assert env.topology().master_addr == "m"


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (PYTORCHJOB, ConfigError, "PET_NPROC_PER_NODE=4 .*`mlenv run`"),
        (TRAINER | {"PET_NPROC_PER_NODE": "many"}, ConfigError, "PET_NPROC_PER_NODE=many"),
        (PALS | PBS, ConfigError, "Set WORLD_SIZE"),
        (CASES["mvapich"][0], NotSetError, "Add `MASTER_ADDR="),
        (LIGHTNING | {"NODE_RANK": "1"}, ConfigError, "nothing supplies the rank"),
    ],
)
def test_init_fails_with_the_fix(given, error, words):
    os.environ.update(given)
    with pytest.raises(error, match=words):
        env.init(rendezvous_timeout=1)


def test_a_lightning_child_of_unknown_rank_is_not_the_master():
    os.environ.update(LIGHTNING, NODE_RANK="1")
    assert not env.is_master()
    with pytest.raises(NotSetError, match="nothing supplies rank"):
        env.get_rank()


@pytest.mark.parametrize(("gpus", "warned"), [("8", 1), ("1", 0)])
def test_idle_gpus_are_warned_of(gpus, warned):
    os.environ.update(SAGEMAKER, SM_HOSTS='["algo-2"]', SM_NUM_GPUS=gpus)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.init()
    assert sum("7 of this node's 8 GPUs" in str(warning.message) for warning in caught) == warned


class TestRegistering:
    def test_one_that_starts_ranks(self):
        os.environ.update(captured("sbatch-no-srun"), ME="2", ALL="4", BOSS="m")
        assert env.get_rank() == 0
        for _ in range(2):
            env.register_launcher("mine", rank="ME", world_size="ALL", master_addr="BOSS")
        assert (env.get_rank(), env.topology().launcher, env.get_master_addr()) == (2, "mine", "m")
        assert env.resolve(os.environ | captured("torchrun-default", 1)).rank == 1

    def test_one_that_starts_nodes(self):
        env.register_launcher("mine", node_rank="NODE", num_nodes="NODES")
        assert env.resolve({"NODE": "1"}).world_size == 1
        with fake_launcher("mine", rank=1, world_size=2):
            assert (env.get_rank(), env.get_local_rank(), env.get_num_nodes()) == (1, 0, 2)

    @pytest.mark.parametrize(
        ("name", "table"),
        [("slurm", {"rank": "A"}), ("My Own", {"rank": "A"}), ("x", {"rank": 1}), ("x", {})],
    )
    def test_a_bad_call_changes_nothing(self, name, table):
        before = state.data.launchers
        with pytest.raises(ConfigError, match=r"test_platforms.py:\d+"):
            env.register_launcher(name, **table)
        assert before == state.data.launchers
