"""Whether `mlenv run` is a job of its own or one node of several, beside what it inherits."""

import re
from pathlib import Path

import pytest
from support import WARM_RUN, captured, free_port, script

PLACE = ("--no-python", "sh", "-c", "echo $RANK $WORLD_SIZE")
IMAGE = {"RANK": "0", "WORLD_SIZE": "1"}


@pytest.fixture
def run(processes):
    return lambda *words, **variables: processes.start("mlenv", "run", *words, variables=variables)


def lines(*jobs):
    return sorted(line for job in jobs for line in job.succeeds().splitlines())


@pytest.mark.parametrize(
    ("variables", "dotenv", "words"),
    [
        ({"NNODES": 2}, "", "NNODES=2 .*--node-rank"),
        ({"NNODES": 2, **IMAGE}, "", "NNODES=2 .*--node-rank"),
        ({"NODE_RANK": 1}, "", "NODE_RANK=1 .*--nnodes"),
        ({}, "NNODES=2\nNODE_RANK=1", r"NNODES=2 \(from .env:1\) and NODE_RANK=1 \(from .env:2\)"),
        ({"NODE_RANK": 0}, "NNODES=2", r"NNODES=2 \(from .env:1\)"),
        (captured("srun-block", 3, **IMAGE), "", "MLENV_LAUNCHER=slurm .*MLENV_LAUNCHER=none"),
        (captured("srun-block", 3), "MLENV_LAUNCHER=none", "MLENV_LAUNCHER=slurm"),
        (captured("srun-block", 3), "", "runs mlenv run 2 times.*--nnodes.*--standalone"),
    ],
)
def test_a_node_that_may_be_one_of_several_does_not_train_alone(run, variables, dotenv, words):
    Path(".env").write_text(dotenv)
    assert re.search(words, run("-n1", *PLACE, **variables).fails())
    assert lines(run("-n1", "--standalone", *PLACE, **variables)) == ["0 1"]


def test_a_rank_of_mlenv_run_starts_a_job_of_its_own(run):
    inner = ("--no-python", "mlenv", "run", "-n1", *PLACE)
    assert lines(run("-n2", *inner, MLENV_RENDEZVOUS_TIMEOUT=20)) == ["0 1", "0 1"]


def test_a_rank_of_torchrun_in_a_pod_starts_a_job_of_its_own(run):
    variables = captured("torchrun-static", 3, PET_NNODES="2", PET_NODE_RANK="1", NNODES="2")
    assert lines(run("-n2", *PLACE, **variables)) == ["0 2", "1 2"]
    port = run("-n1", "--no-python", "printenv", "MASTER_PORT", **variables).succeeds()
    assert port.strip() != variables["MASTER_PORT"]


def test_a_rank_that_has_called_init_starts_a_job_of_its_own(processes):
    command = ["mlenv", "run", "-n1", *PLACE]
    program = script(f"import mlenv, subprocess; mlenv.init(); subprocess.run({command})")
    ranks = processes.ranks(program, 2, MLENV_RENDEZVOUS_TIMEOUT=60)
    assert lines(*ranks) == ["0 1", "0 1"]


def test_mosaicmls_variables_give_the_nodes_and_their_ranks(processes, run):
    assert lines(run(*PLACE, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, NODE_RANK=0)) == ["0 2", "1 2"]
    job = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = free_port()
    command = (*WARM_RUN.split(), *PLACE)
    nodes = [processes.start(*command, variables=job | {"NODE_RANK": n}) for n in (0, 1)]
    assert lines(*nodes) == [f"{rank} 4" for rank in range(4)]
    assert "Pass --nnodes" in run(*PLACE, **job, NODE_RANK=2).fails()
