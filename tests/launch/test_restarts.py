"""Restarts, on one node and on the cluster. programs/faults.py checks that old ranks are gone."""

import contextlib
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS
from launch.journal import launcher_pid, said
from support import WARM_RUN, eventually, free_port, is_running, line_of, script

FAULTS = PROGRAMS / "faults.py"
QUICK = "--rdzv-conf=keep_alive_interval=1,last_call_timeout=1"
CRASH = f"raised KeyError: 'crash', at {PROGRAMS}/{line_of(FAULTS, 'KeyError')}."


@pytest.fixture(autouse=True)
def nothing_is_left(processes):
    yield
    pids = " ".join(path.read_text() for path in Path().glob("pids-*")).split()
    eventually(lambda: not any(map(is_running, pids)), 10)


def rounds(*jobs):
    """Return the world's size in each round, once all its ranks agree on the round's number."""
    found = re.findall(r"round (\d+): rank (\d+) of (\d+)", "".join(job.output for job in jobs))
    sizes = {int(number): int(size) for number, _, size in found}
    expected = [(str(n), str(rank), str(size)) for n, size in sizes.items() for rank in range(size)]
    return [sizes[n] for n in sorted(sizes)] if sorted(found) == sorted(expected) else None


@pytest.mark.life
def test_a_plain_gloo_script_goes_on_after_each_failure(run):
    job = run(FAULTS, "--max-restarts=2", arguments=("crash@1", "exit@0"))
    assert job.succeeds() and rounds(job) == [2, 2, 2]
    assert said(job)[:-1] == [
        f"restart 1 of 2: rank 1 {CRASH}",
        "restart 2 of 2: rank 0 exited with status 9",
    ]


def test_each_round_reads_the_script_anew_and_keeps_the_logs(run):
    program = shutil.copy(PROGRAMS / "rewrites_itself.py", Path.cwd())
    job = run(program, "-n1", "--max-restarts=1", "--log-dir=logs")
    assert job.wait() == 4 and said(job)[-2] == "no restart is left: rank 0 exited with status 4"
    assert re.fullmatch(r"first\n.*attempt 2.*\nsecond\n", Path("logs/rank-0.log").read_text())
    assert Path("logs/rank-0.error.json").read_text() == "first"


def test_a_stall_is_blamed_on_the_rank_that_the_error_file_names(run):
    job = run("leaves_at_stall_limit.py", variables={"PET_MAX_RESTARTS": 1})
    assert job.wait() == 124
    causes = [line for line in said(job) if not line.startswith("the stacks of rank 1")]
    assert [line.count("rank 1 holds up the job.") for line in causes[:2]] == [1, 1]
    assert "rank 0" not in job.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_that_ends_the_ranks_restarts_nothing(run, number):
    source = "import os, time; print('pid', os.getpid()); time.sleep(600)"
    job = run(script(source), "--max-restarts=3")
    eventually(lambda: job.output.count("pid ") == 2)
    job.popen.send_signal(number)
    assert job.wait() == 128 + number and not re.search(r"restart \d", job.output)


def test_a_warning_signal_during_a_restart_reaches_the_new_ranks(run):
    job = run(FAULTS, "--max-restarts=1", arguments=("slow@0", "warned"))
    eventually(Path("ending").exists)
    job.popen.send_signal(signal.SIGUSR1)
    Path("go").touch()
    assert job.succeeds() and Path("warned0").exists() and Path("warned1").exists()


def test_an_elastic_kubeflow_job_gets_its_range_and_its_restarts(processes):
    variables = {"PET_NNODES": "1:2", "PET_NPROC_PER_NODE": 1, "PET_MAX_RESTARTS": 1}
    variables |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ID": "job"}
    variables["PET_RDZV_ENDPOINT"] = f"127.0.0.1:{free_port()}"
    pods = [processes.start(*WARM_RUN.split(), FAULTS, "exit@1", variables=variables) for _ in "ab"]
    assert all(pod.succeeds() for pod in pods) and rounds(*pods) == [2, 2]
    assert not any("mlenv: " in pod.output for pod in pods)


@pytest.fixture
def node(cluster):
    """Starts `mlenv run` by hand on a host."""

    def start(number, flags, *faults):
        words = f"{WARM_RUN} -n1 --shutdown-timeout=5 --rdzv-endpoint=node01:29400 {QUICK} {flags}"
        return cluster(f"node0{number + 1}", *words.format(number).split(), FAULTS, *faults)

    return start


STATIC = "--nnodes=2 --node-rank={} --max-restarts=1"
C10D = "--nnodes=2 --rdzv-backend=c10d --max-restarts=1"
RANGE = "--nnodes=1:3 --rdzv-backend=c10d --max-restarts=1"


@pytest.mark.cluster
@pytest.mark.shipped_default
def test_a_crash_and_a_stall_under_srun(cluster):
    line = ("srun", "-N2", "mlenv", "run", "-n2", "--max-restarts=2", FAULTS, "crash@3", "stall@0")
    job = cluster("login", *line)
    assert job.succeeds() and rounds(job) == [4, 4, 4]
    assert said(job).count(f"restart 1 of 2: rank 3 on node02 {CRASH}") == 1
    assert len(re.findall(r"restart 2 of 2: .*rank 0 on node01", job.output)) == 1


@pytest.mark.cluster
@pytest.mark.parametrize("flags", [STATIC, C10D], ids=["static", "c10d"])
def test_every_node_ends_with_the_last_failure_once_the_budget_is_spent(node, flags):
    jobs = [node(number, flags, "crash@0", "exit@1") for number in (0, 1)]
    assert [job.wait() for job in jobs] == [9, 9] and rounds(*jobs) == [2, 2]
    assert said(jobs[0])[0] == f"restart 1 of 1: rank 0 on node01 {CRASH}"
    assert all("no restart is left: rank 1 on node02 exited with status 9" in said(j) for j in jobs)


@pytest.mark.cluster
def test_a_stopped_rank_that_is_alone_on_its_node(node):
    jobs = [node(number, STATIC, "freeze@1") for number in (0, 1)]
    assert all(job.succeeds() for job in jobs) and rounds(*jobs) == [2, 2]
    assert re.search(r"restart 1 of 1: .*rank 1 on node02", jobs[0].output)


@pytest.mark.cluster
def test_a_failure_after_another_node_has_finished(node):
    jobs = [node(number, STATIC, "late@1") for number in (0, 1)]
    eventually(lambda: rounds(*jobs) == [2])
    eventually(lambda: not is_running(Path("pids-0-0").read_text().split()[0]))
    Path("go").touch()
    assert all(job.succeeds() for job in jobs) and rounds(*jobs) == [2, 2]


@pytest.mark.cluster
@pytest.mark.shipped_default
def test_a_killed_launcher_can_be_replaced(node):
    first, second = (node(number, STATIC, "loop") for number in (0, 1))
    eventually(lambda: rounds(first, second) == [2])
    os.kill(launcher_pid(second), signal.SIGKILL)
    third = node(1, STATIC, "loop")
    assert first.succeeds() and third.succeeds() and rounds(first, second, third) == [2, 2]
    assert said(first)[0] == "restart 1 of 1: lost node 1 (node02)"


@pytest.mark.cluster
def test_the_job_ends_if_the_launcher_with_the_store_is_killed(node):
    jobs = [node(number, STATIC, "loop") for number in (0, 1)]
    eventually(lambda: rounds(*jobs) == [2])
    os.kill(launcher_pid(jobs[0]), signal.SIGKILL)
    assert "cannot restart. The nodes' store at node01:29400 is gone" in jobs[1].fails()


@pytest.mark.cluster
def test_srun_does_not_wait_for_a_killed_launcher(cluster):
    line = f"echo $$ > launcher-$SLURM_PROCID; exec mlenv run -n1 --max-restarts=1 {QUICK} $0 loop"
    job = cluster("login", "srun", "-N2", "sh", "-c", line, FAULTS)
    eventually(lambda: rounds(job) == [2])
    os.kill(int(Path("launcher-1").read_text()), signal.SIGKILL)
    assert "nothing will start it again" in job.fails()
    assert said(job)[0].endswith(": lost node 1 (node02)")


@pytest.mark.cluster
def test_scancel_restarts_nothing(cluster):
    line = ("srun", "-N2", "mlenv", "run", "-n1", "--max-restarts=3", FAULTS, "loop")
    job = cluster("login", *line)
    eventually(lambda: rounds(job) == [2])
    step = cluster("login", "squeue", "-h", "-s", "-o", "%i").succeeds().strip()
    cluster("login", "scancel", "--signal=TERM", step).succeeds()
    assert job.wait() == 128 + signal.SIGTERM and rounds(job) == [2]
    assert not re.search(r"restart \d", job.output)


@pytest.mark.cluster
def test_a_node_joins_a_range_and_one_leaves_it(node):
    faults = ("loop", "loop", "loop")
    first = node(0, RANGE, *faults)
    eventually(lambda: rounds(first) == [1])
    second = node(1, RANGE, *faults)
    eventually(lambda: rounds(first, second) == [1, 2])
    os.kill(launcher_pid(second), signal.SIGTERM)
    assert second.wait() == 128 + signal.SIGTERM
    eventually(lambda: rounds(first, second) == [1, 2, 1])
    Path("stop").touch()
    assert first.succeeds() and "another node has come" in said(first)[0]
    assert said(first)[1] == "restarting the ranks, since mlenv run on node02 got SIGTERM."


@pytest.mark.cluster
@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_one_node_during_a_restart_ends_all(node, signalled):
    jobs = [node(number, STATIC, "slow@0") for number in (0, 1)]
    eventually(lambda: rounds(*jobs) == [2])
    eventually(Path("ending").exists)
    # Node 0 has no ranks by now, and node 1 waits for its own.
    os.kill(launcher_pid(jobs[signalled]), signal.SIGTERM)
    assert all(job.fails() for job in jobs) and rounds(*jobs) == [2]
    assert f"on node0{signalled + 1} got SIGTERM" in jobs[1 - signalled].output


@contextlib.contextmanager
def cut_off(cluster, host):
    cluster(host, "ip", "link", "set", "eth0", "down").succeeds()
    try:
        yield
    finally:
        cluster(host, "ip", "link", "set", "eth0", "up").succeeds()


@pytest.mark.cluster
def test_a_job_survives_a_network_that_is_down_for_a_while(cluster, node):
    jobs = [node(number, C10D, "loop") for number in (0, 1)]
    eventually(lambda: rounds(*jobs) == [2])
    with cut_off(cluster, "node02"):
        time.sleep(5)  # past the keep-alive time
    Path("stop").touch()
    assert all(job.succeeds() and said(job) == [] for job in jobs)


@pytest.mark.cluster
def test_a_node_that_is_cut_off_after_another_has_finished_may_end_well(cluster):
    work = "echo ran; while [ $RANK = 1 -a ! -e go ]; do sleep 0.05; done"
    line = f"{WARM_RUN} -n1 --rdzv-endpoint=node01:29400 {QUICK} {C10D} --no-python sh -c".split()
    debug = {"MLENV_DEBUG": 1}
    jobs = [cluster(host, *line, work, variables=debug) for host in ("node01", "node02")]
    eventually(lambda: "have ended: " in jobs[0].output)
    with cut_off(cluster, "node02"):
        time.sleep(5)  # past the keep-alive time
        Path("go").touch()
    assert [job.succeeds().splitlines().count("ran") for job in jobs] == [1, 1]


def test_nothing_restarts_beside_a_rank_that_sigkill_does_not_end(processes):
    """As one in a driver's call would be. Here the kill is left out instead."""
    program = script("""
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("began")
        time.sleep(600 if os.environ["RANK"] == "0" else 1)
        raise KeyError
    """)
    job = processes.python(f"""
        import sys
        from mlenv.cli import main
        from mlenv.launch.processes import supervision, system
        system.kill_sessions = lambda pids: None
        supervision._TIME_TO_DIE = 0.1
        supervision.JobOutput.wait_for_end = lambda _: None  # the supervisor's end ends the rank
        sys.exit(main(["run", "-n2", "--max-restarts=1", "--shutdown-timeout=0", {program!r}]))
    """)
    assert job.fails().count("began\n") == 2 and "SIGKILL has not ended rank 0" in said(job)[-1]
