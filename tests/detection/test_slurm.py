import os
from pathlib import Path

import pytest
from support import PYTHON, captured

from mlenv import ConfigError, env


def test_local_size_is_this_nodes_entry():
    variables = captured("srun-uneven", 6, SLURM_STEP_TASKS_PER_NODE="3(x2),1")
    assert env.resolve(variables | {"SLURM_NTASKS_PER_NODE": "3"}).local_world_size == 1


def test_a_heterogeneous_job_numbers_nodes_in_another_order_than_it_counts_tasks():
    # Seen under `srun -w node03 -n3 : -w node01,node02 -n2`.
    seen = {"SLURMD_NODENAME": "node03", "SLURM_GTIDS": "0,1,2", "SLURM_NODEID": "0"}
    variables = captured("het", 0, **seen, SLURM_STEP_TASKS_PER_NODE="1(x2),3")
    assert env.resolve(variables).local_world_size == 3
    del variables["SLURM_GTIDS"], variables["SLURMD_NODENAME"]
    assert env.resolve(variables, hostname="node03.example").local_world_size == 3


@pytest.mark.parametrize("submitted_from", ["srun-block", "srun-subset"])
def test_a_batch_script_ignores_the_step_that_submitted_it(submitted_from):
    topology = env.resolve(captured(submitted_from) | captured("sbatch-no-srun"))
    assert (topology.launcher, topology.world_size) == ("none", 1)


def test_a_thousand_steps_of_one_job_have_a_thousand_ports():
    steps = (captured("srun-block", SLURM_STEP_ID=str(step)) for step in range(1000))
    assert len({env.resolve(variables).master_port for variables in steps}) == 1000


def test_a_bad_node_list_breaks_only_the_address():
    os.environ.update(captured("srun-block", 3, SLURM_STEP_NODELIST="oak[01"))
    assert (env.get_rank(), env.get_local_world_size()) == (3, 2)
    assert env.get_master_port() > 0
    with pytest.raises(ConfigError, match=r"SLURM_STEP_NODELIST=oak\[01"):
        env.get_master_addr()


@pytest.mark.parametrize(
    ("name", "rank", "job_id", "restarts"),
    [
        ("requeue-0", 0, "3", 0),
        ("requeue-1", 0, "3", 1),
        ("sbatch-no-srun", 0, "16", 0),
        ("srun-torchrun", 0, "36", 0),
        ("sbatch-openmpi4", 0, "38", 0),
        ("torchrun-restart-1", 3, "demo", 1),
        ("torchrun-static", 0, None, 0),
    ],
)
def test_job_facts(name, rank, job_id, restarts):
    os.environ.update(captured(name, rank))
    assert (env.get_job_id(), env.get_restart_count()) == (job_id, restarts)


def test_a_requeue_shows_through_torchrun():
    os.environ.update(captured("srun-torchrun", SLURM_RESTART_COUNT="2"))
    assert env.get_restart_count() == 2


def test_the_host_table_of_a_large_uneven_job(processes):
    """At a cost that grows with the square, this would outlast the deadline many times."""
    program = Path(__file__).with_name("programs") / "large_host_table.py"
    assert processes.start(PYTHON, program).succeeds(60) == "True\n"
