"""Nodes that fail again, and spares. Without the cluster, each is a process on loopback."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from launch.journal import events, launcher_pid, said, summary_of
from support import WARM_RUN, eventually, free_port, script

SPARE = "waits as a spare"
# The node that `fail-N` names fails in attempt N. All others work until there is a file `done`.
WORK = """
    attempt=$((TORCHELASTIC_RESTART_COUNT + 1)); echo "ran $attempt of $WORLD_SIZE"
    until [ -e done ]; do grep -qsx $NODE fail-$attempt && exit 5; sleep 0.05; done
"""


@pytest.fixture
def node(processes):
    port = free_port()

    def start(number, nnodes, *command, settings="last_call_timeout=600"):
        conf = f"is_host={number == 0},keep_alive_interval=1,{settings}"
        line = f"{WARM_RUN} -n1 --nnodes={nnodes} --rdzv-backend=c10d"
        line += f" --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf={conf} --max-restarts=4"
        command = command or ("--no-python", "sh", "-c", WORK)
        return processes.start(
            *line.split(), "--log-dir=logs", *command, variables={"NODE": number}
        )

    return start


def fail(job, *nodes):
    """Have these nodes fail, one in each attempt, and wait for the attempt after them."""
    for attempt, node in enumerate(nodes, 1):
        eventually(lambda attempt=attempt: f"ran {attempt} of" in job.output)
        Path(f"fail-{attempt}").write_text(f"{node}\n")
    eventually(lambda: f"ran {len(nodes) + 1} of" in job.output)


def finish(*jobs):
    Path("done").touch()
    for job in jobs:
        job.succeeds()


def sizes():
    return [event["world_size"] for event in events("attempt_started")]


def test_a_node_that_fails_twice_in_a_row_is_left_out_without_a_last_call(node):
    jobs = [node(number, "2:3") for number in range(3)]
    fail(jobs[0], 1, 1)
    eventually(lambda: SPARE in jobs[1].output)
    finish(*jobs)
    assert sizes() == [3, 3, 2] and "ran 3" not in jobs[1].output
    assert [event["attempt"] for event in events("node_left_out")] == [3]
    assert re.fullmatch(r"Both failures .*, which was then left out\.", summary_of(jobs[0])[-1])


def test_a_range_that_is_not_full_restarts_without_another_last_call(node):
    jobs = [node(number, "2:3") for number in range(3)]
    fail(jobs[0], 1, 1)
    jobs[1].popen.terminate()
    jobs[1].wait()
    Path("fail-3").write_text("2\n")
    eventually(lambda: "ran 4 of 2" in jobs[0].output)
    finish(jobs[0], jobs[2])


def test_failures_that_are_not_in_a_row_leave_nobody_out(node):
    jobs = [node(number, "2:3") for number in range(3)]
    fail(jobs[0], 1, 2, 1)
    finish(*jobs)
    assert sizes() == [3, 3, 3, 3] and "left out" not in jobs[0].output


@pytest.mark.parametrize(("nnodes", "bad"), [("1:2", 0), ("2", 1)], ids=["endpoint", "needed"])
def test_a_bad_node_that_cannot_be_left_out_is_named(node, nnodes, bad):
    jobs = [node(number, nnodes) for number in range(2)]
    fail(jobs[0], bad, bad)
    finish(*jobs)
    assert sizes() == [2, 2, 2] and not events("node_left_out")
    assert "which could not be left out" in summary_of(jobs[0])[-1]


def test_an_error_that_every_node_raises_is_held_against_none(node):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if os.environ["NODE"] == "1":
            while not os.path.exists(f"ready-{attempt}"):
                time.sleep(0.01)
            os.mkdir(f"failing-{attempt}")
        else:
            os.mkdir(f"ready-{attempt}")
            while not os.path.exists(f"failing-{attempt}"):
                time.sleep(0.01)
            time.sleep(0.02)
        assert attempt == "2", "a fault of the script's"
    """
    program = script(source)
    finish(*[node(number, "1:2", program) for number in range(2)])
    assert sizes() == [2, 2, 2]


@pytest.mark.shipped_default
def test_a_spare_outwaits_the_join_timeout_and_takes_a_bad_nodes_place(node):
    jobs = [node(number, "2") for number in range(2)]
    eventually(lambda: "ran 1" in jobs[0].output)
    spare = node(2, "2", settings="join_timeout=3")
    eventually(lambda: SPARE in spare.output)
    time.sleep(4)
    fail(jobs[0], 1, 1)
    finish(*jobs, spare)
    assert re.findall(r"ran (\d)", jobs[1].output) == ["1", "2"]
    assert re.findall(r"ran (\d)", spare.output) == ["3"]


def test_a_node_that_was_left_out_is_used_when_too_few_others_remain(node):
    jobs = [node(number, "2:3", settings="last_call_timeout=1") for number in range(3)]
    eventually(lambda: sizes()[-1:] == [3])
    first = len(sizes())  # the third node may have come after the last call
    for attempt in (first, first + 1):
        Path(f"fail-{attempt}").write_text("1\n")
    eventually(lambda: f"ran {first + 2} of 2" in jobs[2].output)
    jobs[2].popen.terminate()
    eventually(lambda: f"ran {first + 3} of 2" in jobs[1].output)
    finish(*jobs[:2])


def test_a_spare_ends_with_the_status_of_a_job_that_fails(node):
    jobs = [node(number, "2") for number in range(2)]
    eventually(lambda: "ran 1" in jobs[0].output)
    spare = node(2, "2")
    eventually(lambda: SPARE in spare.output)
    for attempt in range(1, 6):
        Path(f"fail-{attempt}").write_text("0\n")
    assert [job.wait() for job in (*jobs, spare)] == [5, 5, 5]
    assert "ran" not in spare.output.split() and said(spare)[-1].endswith("exited with status 5")


@pytest.mark.cluster
def test_a_node_is_known_by_its_host_until_it_is_stopped_and_started_again(cluster):
    def start(host):
        line = f"{WARM_RUN} -n1 --nnodes=1:2 --rdzv-endpoint=node01 --max-restarts=4 --log-dir=logs"
        words = (*line.split(), "--rdzv-conf=keep_alive_interval=1,last_call_timeout=600")
        return cluster(host, *words, "--no-python", "sh", "-c", WORK, variables={"NODE": host})

    first = start("node01")
    for attempt in (1, 2):
        dying = start("node02")
        eventually(lambda job=dying: " of 2" in job.output)
        os.kill(launcher_pid(dying), signal.SIGKILL)
        eventually(lambda attempt=attempt: f"restart {attempt} of 4: lost" in first.output)
    left_out = start("node02")
    eventually(lambda: SPARE in left_out.output)
    left_out.popen.terminate()
    assert left_out.wait() == 128 + signal.SIGTERM
    repaired = start("node02")
    eventually(lambda: "ran 4 of 2" in repaired.output)
    finish(first, repaired)
    assert sizes() == [2, 2, 1, 2]


def start_under_srun(cluster, work):
    line = "srun -N3 mlenv run -n1 --nnodes=2:3 --max-restarts=4 --log-dir=logs"
    line += " --rdzv-conf=keep_alive_interval=1,last_call_timeout=600 --no-python sh -c"
    return cluster("login", *line.split(), f"NODE=$SLURMD_NODENAME; {work}")


@pytest.mark.cluster
def test_under_srun_it_is_said_once_that_a_node_is_left_out(cluster):
    job = start_under_srun(cluster, WORK)
    fail(job, "node02", "node02")
    finish(job)
    assert [line.split()[0] for line in said(job)] == ["restart", "restart", "leaving", "finished"]
    assert events("attempt_started")[-1]["hosts"] == ["node01", "node03"]


@pytest.mark.cluster
def test_under_srun_nobody_waits_for_a_lost_node_to_be_started_again(cluster):
    job = start_under_srun(cluster, f"[ $NODE = node03 ] && kill -KILL $SLURM_TASK_PID; {WORK}")
    eventually(lambda: "ran 2 of 2" in job.output)
    Path("done").touch()
    assert job.wait() == 128 + signal.SIGKILL  # srun gives the worst of its tasks
    (end,) = events("job_ended")
    assert (end["result"], end["status"]) == ("finished", 0)
    assert 2.5 < end["lost_seconds"] < end["seconds"]  # the keep-alive time is 3 s
