"""`mlenv run` on several nodes. Without the cluster, each is a process on loopback."""

import os
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS
from support import CLUSTER, PROBE, PYTHON, WARM_RUN, assert_layout, eventually, free_port, reports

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
@pytest.mark.shipped_default
def test_uneven_nodes_form_one_world(processes, flags, variables):
    port = free_port()
    jobs = []
    for node, count in enumerate((3, 1)):
        line = f"env {variables} {WARM_RUN} -n{count} {flags}".format(node=node, port=port)
        jobs.append(processes.start(*line.split(), *PLACE))
    found = sorted(line.split() for job in jobs for line in job.succeeds().splitlines())
    assert [place[:3] for place in found] == [[str(r), "4", str(r // 3)] for r in range(4)]
    assert len({place[3] for place in found}) == 1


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
    job["MASTER_PORT"] = free_port()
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
    variables |= {"MASTER_PORT": free_port(), "MLENV_RENDEZVOUS_TIMEOUT": 1}
    output = processes.start(*WARM_RUN.split(), "-n2", *PLACE, variables=variables).fails()
    assert "Missing: nodes 1-2" in output
    assert re.search(r"RANK=0 .* node's number.*WORLD_SIZE=3 .*--nnodes and --node-rank", output)


def test_two_jobs_at_one_port_do_not_train_together(processes):
    flags = ("-n1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    jobs = [
        processes.start(*WARM_RUN.split(), *flags, "--node-rank", node, "--rdzv-id", name, *PLACE)
        for node, name in enumerate("ab")
    ]
    assert all("differ in --rdzv-id: 'a', 'b'" in job.fails() for job in jobs)


@pytest.mark.parametrize(
    ("number", "words"),
    [("", "1 came, and 3 are needed"), ("--node-rank=1", "Missing: nodes 0, 2")],
)
def test_c10d_says_which_nodes_came(processes, number, words):
    flags = f"--nnodes=3 --rdzv-backend=c10d --rdzv-endpoint=localhost:{free_port()}"
    line = f"{WARM_RUN} -n1 {flags} {number} --rdzv-conf=join_timeout=1"
    assert words in processes.start(*line.split(), *PLACE).fails()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_signal_ends_a_node_that_waits_for_the_others(processes):
    port = free_port()
    job = processes.start(
        *f"{WARM_RUN} -n1 --nnodes=2 --rdzv-endpoint=127.0.0.1:{port}".split(), *PLACE
    )
    eventually(lambda: is_listening(port))
    job.popen.terminate()
    assert (job.wait(30), job.output) == (128 + signal.SIGTERM, "")


def test_two_nodes_with_one_number_are_refused(processes):
    line = f"{WARM_RUN} -n1 --nnodes=3 --rdzv-endpoint=127.0.0.1:{free_port()}".split()
    jobs = [processes.start(*line, "--node-rank", node, *PLACE) for node in (0, 1, 1)]
    eventually(lambda: any("another mlenv run is node 1" in job.output for job in jobs))


def test_a_taken_port_is_named(processes):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        flags = ("--nnodes=2", "--master-addr=127.0.0.1", "--master-port", holder.getsockname()[1])
        job = processes.start(*WARM_RUN.split(), "-n1", *flags, *PLACE)
        assert "the port is taken" in job.fails()


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--rdzv-backend=c10d --rdzv-conf=store_type=file --rdzv-endpoint={file}", ""),
        ("--node-rank={node}", "INIT_METHOD=file://{file}"),
    ],
    ids=["c10d", "init-method"],
)
def test_nodes_meet_in_a_file(processes, tmp_path, flags, variables):
    line = f"env {variables} {WARM_RUN} -n1 --nnodes=2 --local-addr=127.0.0.1 {flags}"
    lines = [line.format(node=node, file=tmp_path / "store").split() for node in (0, 1)]
    jobs = [processes.start(*words, *PLACE) for words in lines]
    assert sorted(job.succeeds()[:4] for job in jobs) == ["0 2 ", "1 2 "]
    assert not (tmp_path / "store").exists()


def test_a_node_may_begin_the_next_job_while_another_still_runs_the_last(processes):
    line = f"{WARM_RUN} -n1 --nnodes=2 --rdzv-endpoint=127.0.0.1:{free_port()}".split()
    waits = ("--no-python", "sh", "-c", "while [ $RANK = 0 -a ! -e go ]; do sleep 0.1; done")
    flags = ("--exit-barrier-timeout=0", "--node-rank")
    first = [processes.start(*line, *flags, node, *waits) for node in (0, 1)]
    first[1].succeeds()
    early = processes.start(*line, "--node-rank=1", *PLACE, variables={"MLENV_DEBUG": 1})
    eventually(lambda: "the job is closed" in early.output)
    Path("go").touch()
    assert first[0].succeeds() == ""
    assert processes.start(*line, "--node-rank=0", *PLACE).succeeds().startswith("0 2 ")
    assert "\n1 2 " in early.succeeds()


@pytest.mark.cluster
@pytest.mark.parametrize("flags", ["", "--rdzv-backend=c10d --rdzv-endpoint=node02"])
def test_a_plain_script_runs_where_host_names_point_at_loopback(cluster, flags):
    subprocess.run([CLUSTER, "up", "--loopback-hostname"], check=True, timeout=90)
    line = f"srun -N2 {WARM_RUN} -n1 {flags}".split()
    output = cluster("login", *line, PROGRAMS / "faults.py").succeeds()
    assert output.count("of 2") == 2 and "mlenv" not in output


@pytest.mark.cluster
def test_an_mpi_launcher_names_the_nodes(cluster):
    line = ("mpiexec.mpich", "-hosts", "node02,node01", "-ppn", 1, "mlenv", "run", "-n1")
    assert_layout(cluster("login", *line, PROBE).succeeds(), "21")


@pytest.mark.cluster
def test_two_machines_with_only_ssh(cluster):
    """The lines of docs/nodes.md."""
    command = f"{shlex.quote(os.path.dirname(PYTHON))}/mlenv run -n 2 --nnodes 2"
    command = f"RES_OPTIONS=attempts:0 {command} --master-addr node01"
    line = f"""
        ssh node02 "{command} --node-rank 1 {PROBE}" > other &
        {command} --node-rank 0 {PROBE} && wait $! && cat other
    """
    assert_layout(cluster("node01", "sh", "-c", line).succeeds(), "1122")


@pytest.mark.cluster
@pytest.mark.shipped_default
def test_the_slurm_line_of_torchs_tutorial(cluster):
    flags = "--nnodes 2 --nproc_per_node 2 --rdzv_id 77 --rdzv_backend c10d --node_rank 0"
    line = f"srun -N2 {WARM_RUN} {flags} --rdzv_endpoint node01:29500"
    assert_layout(cluster("login", *line.split(), PROBE).succeeds(), "1122")
