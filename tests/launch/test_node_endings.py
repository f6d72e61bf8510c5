"""How the nodes of a job come, go and end. Each is a process on loopback."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from launch.helpers import family, signal_members
from launch.journal import CHECKPOINTS, notes, said, whole_attempts
from support import WARM_RUN, eventually, free_port, script

KEEP_ALIVE = 1.5
PAIR = "--nnodes=2"
# Node 0 ends at once, and node 1 once there is a file `go`.
UNEVEN = "echo WORKING; while [ $RANK = 1 -a ! -e go ]; do sleep 0.05; done"


@pytest.fixture
def node(processes):
    """Starts the node with this number, which tells each of its steps."""
    port = free_port()

    def start(number, flags, *command, settings=""):
        conf = f"keep_alive_interval={KEEP_ALIVE},keep_alive_max_attempt=1,last_call_timeout=0.1"
        conf += f",is_host={number == 0},{settings}".rstrip(",")
        line = f"{WARM_RUN} -n1 --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf={conf} {flags}"
        variables = {"MLENV_DEBUG": 1, "NODE": number}
        return processes.start(*line.split(), "--node-rank", number, *command, variables=variables)

    return start


def shell(source):
    return "--no-python", "sh", "-c", source


def wait_for_step(job, words, count=1):
    eventually(lambda: job.output.count(words) >= count)


def wait_until_training(size):
    eventually(lambda: list(whole_attempts("training").values())[-1:] == [size])


def at_exit_barrier(node, flags):
    jobs = [node(number, flags, *shell(UNEVEN)) for number in (0, 1)]
    wait_for_step(jobs[0], "have ended: ")
    wait_for_step(jobs[1], "WORKING")
    return jobs


@pytest.mark.shipped_default
def test_the_nodes_leave_together(node):
    jobs = at_exit_barrier(node, PAIR)
    time.sleep(1.5)
    assert jobs[0].popen.poll() is None
    Path("go").touch()
    assert all(job.succeeds() and said(job) == [] for job in jobs)


def test_a_node_leaves_at_the_exit_barrier_timeout_and_the_other_goes_on(node):
    first, second = at_exit_barrier(node, f"{PAIR} --exit-barrier-timeout=0.5")
    assert re.search(r"waited 0.5 s for node 1 .*--exit-barrier-timeout", first.succeeds())
    time.sleep(1)
    Path("go").touch()
    assert second.succeeds() and said(second) == []


def test_a_signal_ends_the_wait_at_the_exit_barrier_and_no_healthy_rank(node):
    first, second = at_exit_barrier(node, PAIR)
    first.popen.terminate()
    first.succeeds(30)
    Path("go").touch()
    assert second.succeeds() and said(second) == []


@pytest.mark.shipped_default
def test_nodes_that_all_get_sigterm_wait_for_the_slowest_checkpoint(node):
    jobs = [node(n, f"{PAIR} --shutdown-timeout=60", CHECKPOINTS, "--shard=2") for n in (0, 1)]
    wait_until_training(2)
    for job in jobs:
        job.popen.terminate()
    jobs[0].succeeds()
    assert whole_attempts("stopped") == {0: 2}
    assert jobs[1].succeeds() and said(jobs[0]) == said(jobs[1]) == []


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.shipped_default
def test_a_failure_before_the_group_exists_ends_every_node(node, culprit):
    source = f"import mlenv; assert mlenv.get_rank() != {culprit}, 'no data'; mlenv.init()"
    program = script(source)
    for job in [node(number, PAIR, program) for number in (0, 1)]:
        assert job.wait(60) == 1
        assert re.search(
            rf": rank {culprit} on \S+ raised AssertionError: no data, at program.py:1.$",
            said(job)[-1],
        )


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_node_ends_ranks_that_would_not_notice(node, killed):
    jobs = [node(number, PAIR, *shell("echo WORKING; exec sleep 600")) for number in (0, 1)]
    eventually(lambda: all("WORKING" in job.output for job in jobs))
    os.kill(jobs[killed].pid, signal.SIGKILL)
    assert jobs[1 - killed].wait(60) == 1
    assert f": lost node {killed} " in said(jobs[1 - killed])[0]


def test_a_stopped_launcher_does_not_harm_its_healthy_job(node):
    jobs = [node(number, PAIR, CHECKPOINTS) for number in (0, 1)]
    wait_until_training(2)
    os.kill(jobs[1].pid, signal.SIGSTOP)
    time.sleep(2 * KEEP_ALIVE)
    os.kill(jobs[1].pid, signal.SIGCONT)
    Path("enough").touch()
    assert all(job.succeeds() and said(job) == [] for job in jobs)
    assert whole_attempts("finished") == {0: 2}


def test_a_stopped_node_is_left_out_of_a_restart_and_comes_back(node):
    jobs = [node(number, "--nnodes=1:2 --max-restarts=1", CHECKPOINTS) for number in (0, 1)]
    wait_until_training(2)
    os.kill(jobs[1].pid, signal.SIGSTOP)
    os.kill(notes("training")[-1]["pid"], signal.SIGKILL)
    wait_until_training(1)
    os.kill(jobs[1].pid, signal.SIGCONT)
    wait_until_training(2)
    Path("enough").touch()
    assert all(job.succeeds() for job in jobs)
    assert "restart 1 of 1: lost node 1" in jobs[0].output


def test_a_node_that_is_silent_after_another_has_finished_restarts_nothing(node):
    flags = "--nnodes=1:2 --max-restarts=3"
    jobs = [node(n, flags, *shell(UNEVEN), settings="last_call_timeout=60") for n in (0, 1)]
    wait_for_step(jobs[0], "have ended: ")
    wait_for_step(jobs[1], "WORKING")
    os.kill(jobs[1].pid, signal.SIGSTOP)
    time.sleep(2 * KEEP_ALIVE)
    os.kill(jobs[1].pid, signal.SIGCONT)
    Path("go").touch()
    assert [job.succeeds().count("WORKING") for job in jobs] == [1, 1]


def test_a_node_that_is_killed_after_another_has_finished_costs_a_restart(node):
    flags = "--nnodes=1:2 --max-restarts=1"
    first = node(0, flags, *shell(UNEVEN), settings="last_call_timeout=60")
    second = node(1, flags, *shell(UNEVEN), settings="last_call_timeout=60")
    wait_for_step(first, "have ended: ")
    os.kill(second.pid, signal.SIGKILL)
    wait_for_step(first, "restart 1 of 1: lost node 1")
    Path("go").touch()
    assert node(1, flags, *shell(UNEVEN)).succeeds() and first.succeeds().count("WORKING") == 2


def test_init_gives_up_when_sigterm_to_every_node_has_killed_a_peer(node):
    source = """
        import signal, time, mlenv
        if mlenv.get_rank() == 0:
            mlenv.stop_on(signal.SIGTERM)
        print("ready")
        time.sleep(600 * mlenv.get_rank())
        mlenv.init()
    """
    program = script(source)
    jobs = [node(number, PAIR, program) for number in (0, 1)]
    eventually(lambda: all("ready\n" in job.output for job in jobs))
    for job in jobs:
        job.popen.terminate()
    assert jobs[0].wait(60) != 0 and jobs[1].wait(60) == 128 + signal.SIGTERM


@pytest.mark.parametrize("stop_on", ["SIGUSR1", "SIGTERM"])
@pytest.mark.shipped_default
def test_a_node_joins_two_others_and_leaves_them_at_no_cost(node, stop_on):
    command = (CHECKPOINTS, f"--stop-on={stop_on}")
    jobs = [node(number, "--nnodes=2:3", *command) for number in (0, 1)]
    wait_until_training(2)
    third = node(2, "--nnodes=2:3", *command)
    wait_until_training(3)
    third.popen.terminate()
    assert third.wait() == (0 if stop_on == "SIGTERM" else 128 + signal.SIGTERM)
    wait_until_training(2)
    Path("enough").touch()
    assert all(job.succeeds() for job in jobs)
    came, left = said(*jobs)
    assert "another node has come" in came and "got SIGTERM" in left
    assert whole_attempts("finished") == {2: 2}


@pytest.mark.parametrize(
    ("flags", "signalled"), [("--nnodes=2:3", 1), ("--nnodes=2:3", 0), (PAIR, 1)]
)
def test_nodes_that_cannot_go_on_after_one_has_stopped_do_not_exit_with_0(node, flags, signalled):
    jobs = [node(number, flags, CHECKPOINTS, settings="join_timeout=5") for number in (0, 1)]
    wait_until_training(2)
    jobs[signalled].popen.terminate()
    assert jobs[signalled].succeeds() and whole_attempts("stopped") == {0: 2}
    assert "cannot restart" in jobs[1 - signalled].fails()


def test_a_sigterm_after_the_last_step_does_not_run_the_job_again(node):
    command = (CHECKPOINTS, "--steps=1", "--shard=2")
    jobs = [node(n, "--nnodes=1:2", *command, settings="last_call_timeout=60") for n in (0, 1)]
    eventually(lambda: notes("finished"))
    jobs[1].popen.terminate()
    assert all(job.succeeds() for job in jobs) and whole_attempts("started") == {0: 2}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda n: n.name)
def test_the_others_meet_without_a_node_that_goes_during_the_first_meeting(node, number):
    command = shell("echo ran $WORLD_SIZE $TORCHELASTIC_RESTART_COUNT")
    first, goes = (
        node(n, "--nnodes=3:4", *command, settings="last_call_timeout=0.2") for n in (0, 3)
    )
    wait_for_step(first, "has joined", 2)
    os.kill(goes.pid, number)
    others = [node(n, "--nnodes=3:4", *command) for n in (1, 2)]
    assert all("ran 3 0\n" in job.succeeds() for job in (first, *others))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda n: n.name)
def test_the_others_meet_without_a_node_that_goes_during_a_restart(node, number):
    # The last node fails, and the others put off the restart until there is a file `go`.
    command = shell("""
        trap '' TERM; echo ran $WORLD_SIZE; touch rank$RANK
        until [ $(ls rank* | wc -l) = 4 ] && [ $RANK = 3 -o -e go ]; do sleep 0.05; done
        [ $RANK != 3 ]
    """)
    flags = "--nnodes=3:5 --max-restarts=1"
    jobs = [node(n, flags, *command, settings="last_call_timeout=3") for n in range(4)]
    wait_for_step(jobs[0], "(node 3) have ended")
    os.kill(jobs[3].pid, number)
    Path("go").touch()
    assert [re.findall(r"ran (\d)", job.succeeds()) for job in jobs[:3]] == [["4", "3"]] * 3


CRASHES_TWICE = """
    import os, signal, sys, time
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    def on_warning(*_):
        os.write(1, b"saved " if attempt == 2 else b"crashed ")  # print() may be under way
        sys.exit(attempt < 2)
    signal.signal(signal.SIGUSR1, on_warning)
    print("ready")
    for _ in range(6000):  # one long sleep would miss a signal that comes just as it begins
        time.sleep(0.1)
"""
SLOW_TO_START = """
    import os, signal, sys, time
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == 0:
        sys.exit(1)
    print("WORKING")
    time.sleep(600 if attempt == 1 else 0)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
    for _ in range(6000):
        time.sleep(0.1)
"""


def test_a_warning_is_held_across_two_crashes(run):
    job = run(script(CRASHES_TWICE), "-n1", "--max-restarts=2")
    wait_for_step(job, "ready")
    job.popen.send_signal(signal.SIGUSR1)
    assert re.findall(r"crashed|saved", job.succeeds(60)) == ["crashed", "crashed", "saved"]


def test_a_warning_to_every_process_that_kills_restarted_ranks_is_held_for_the_next(run):
    job = run(script(SLOW_TO_START), "-n1", "--max-restarts=1")
    wait_for_step(job, "WORKING")
    signal_members(job, reversed(family(job.pid)), signal.SIGUSR1)
    assert "saved" in job.succeeds(60)
    assert said(job)[1].endswith("rank 0 was killed by SIGUSR1 before it had a handler.")


def test_the_debug_log_shows_no_word_of_the_command_line(node):
    command = ("--rdzv-id=hush1", script("raise KeyError('hush2')"), "--key=hush3")
    for job in [node(number, PAIR, *command) for number in (0, 1)]:
        steps = "".join(re.findall(r"(?m)^mlenv\[\d+\] .*", job.fails()))
        assert "have ended: FAILURE" in steps and "hush" not in steps
