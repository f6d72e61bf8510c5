"""`mlenv run` on several nodes. Without the cluster, each is a process on loopback."""

import os
import re
import shlex
from pathlib import Path

import pytest
from support import PROBE, PYTHON, WARM_RUN, assert_layout, reports

from mlenv import env

PLACE = ("--no-python", "sh", "-c", "echo $RANK $WORLD_SIZE $GROUP_RANK $MASTER_PORT")


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("", "NNODES=2 NODE_RANK={node} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"),
        (  # nanoGPT's, on a platform whose WORLD_SIZE counts all processes
            "--nnodes=2 --node_rank={node} --master_addr=127.0.0.1 --master_port={port}",
            "RANK={node} WORLD_SIZE=4",
        ),
    ],
    ids=["variables", "flags"],
)
def test_uneven_nodes_form_one_world(processes, flags, variables):
    port, jobs = env.get_random_port(), []
    for node, count in enumerate((3, 1)):
        line = f"env {variables} {WARM_RUN} -n{count} {flags}".format(node=node, port=port)
        jobs.append(processes.start(*line.split(), *PLACE))
    found = sorted(line.split() for job in jobs for line in job.succeeds().splitlines())
    assert [place[:3] for place in found] == [[str(r), "4", str(r // 3)] for r in range(4)]
    assert len({place[3] for place in found}) == 1


def test_the_nodes_of_a_dotenv_file_are_named_as_ignored(processes):
    Path(".env").write_text("NNODES=2\nNODE_RANK=1\nMASTER_ADDR=127.0.0.1")
    output = processes.start("mlenv", "run", "-n1", *PLACE).succeeds()
    assert re.search(r"ignoring NNODES=2 .*env:1.* and NODE_RANK=1 .*env:2.*\n0 1 0 ", output)


def test_plain_python_stays_alone_and_says_so():
    os.environ.update(NNODES="2", NODE_RANK="1", MASTER_ADDR="127.0.0.1")
    with pytest.warns(UserWarning, match="NNODES=2 and NODE_RANK=1 .*`mlenv run`"):
        assert env.init().world_size == 1


@pytest.mark.parametrize(
    ("flags", "variables"),
    [("--standalone", {}), ("--nnodes=1", {}), ("", {"MLENV_LAUNCHER": "none"})],
)
def test_a_node_can_be_told_to_run_alone(processes, flags, variables):
    several = {"RANK": 1, "WORLD_SIZE": 2, "NNODES": 2, "NODE_RANK": 1} | variables
    job = processes.start("mlenv", "run", "-n1", *flags.split(), *PLACE, variables=several)
    assert job.succeeds().startswith("0 1 0 ")


def test_a_kubeflow_pod_fans_out_to_the_promised_ranks(processes):
    job = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = env.get_random_port()
    pods = [
        processes.start(*WARM_RUN.split(), PROBE, variables=job | {"RANK": n, "PET_NODE_RANK": n})
        for n in (0, 1)
    ]
    found = reports("".join(pod.succeeds() for pod in pods))
    places = [(r["rank"], r["node_rank"], r["local_rank"], r["world_size"]) for r in found]
    assert places == [(0, 0, 0, 4), (1, 0, 1, 4), (2, 1, 0, 4), (3, 1, 1, 4)]


def test_an_absent_node_is_named_with_how_the_variables_were_read(processes):
    variables = {
        "RANK": 0,
        "WORLD_SIZE": 3,
        "NNODES": 1,
        "NODE_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
    }
    variables |= {"MASTER_PORT": env.get_random_port(), "MLENV_RENDEZVOUS_TIMEOUT": 1}
    output = processes.start(*WARM_RUN.split(), "-n2", *PLACE, variables=variables).fails()
    assert "Missing: nodes 1-2" in output
    assert re.search(r"RANK=0 .* node's number.*WORLD_SIZE=3 .*--nnodes and --node-rank", output)


def test_two_jobs_at_one_port_do_not_train_together(processes):
    flags = ("-n1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{env.get_random_port()}")
    jobs = [
        processes.start(*WARM_RUN.split(), *flags, "--node-rank", node, "--rdzv-id", name, *PLACE)
        for node, name in enumerate("ab")
    ]
    assert all("differ in --rdzv-id: 'a', 'b'" in job.fails() for job in jobs)


@pytest.mark.cluster
def test_two_machines_with_only_ssh(cluster):
    """The lines of docs/run.md."""
    command = f"{shlex.quote(os.path.dirname(PYTHON))}/mlenv run -n 2 --nnodes 2"
    command = f"RES_OPTIONS=attempts:0 {command} --master-addr node01"
    line = f"""
        ssh node02 "{command} --node-rank 1 {PROBE}" > other &
        {command} --node-rank 0 {PROBE} && wait $! && cat other
    """
    assert_layout(cluster("node01", "sh", "-c", line).succeeds(), "1122")


@pytest.mark.cluster
def test_the_slurm_line_of_torchs_tutorial(cluster):
    flags = "--nnodes 2 --nproc_per_node 2 --rdzv_id 77 --rdzv_backend c10d --node_rank 0"
    line = f"srun -N2 {WARM_RUN} {flags} --rdzv_endpoint node01:29500"
    assert_layout(cluster("login", *line.split(), PROBE).succeeds(), "1122")
