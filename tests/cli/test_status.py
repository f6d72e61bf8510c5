"""`mlenv status`, on running jobs. Other tests' jobs may be running too."""

import json
import os
import random
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
from support import PYTHON, WARM_PYTHON, eventually

from mlenv.cli.status import render
from mlenv.job.status import State, Status

PROGRAMS = Path(__file__).with_name("programs")
LOOPING = PROGRAMS / "looping.py"


def ready(count):
    """Return the job's id once that many ranks have started."""
    eventually(lambda: len(list(Path().glob("ready-*"))) == count, 150)
    time.sleep(0.1)
    return next(Path().glob("ready-*")).read_text()


def status(processes, *arguments):
    return processes.start("mlenv", "status", *arguments).succeeds(30)


def with_id(name):
    return {"PBS_JOBID": f"{name}{os.getpid()}.server"}


def test_a_slow_rank_stands_out_and_the_job_is_left_as_it_was(processes):
    ranks = processes.ranks(LOOPING, 3, "slow", 1, **with_id("slow"))
    job = ready(3)
    text = eventually(lambda: "wait for rank 1." in (text := status(processes, job)) and text)
    title = rf"job {job}: 3 ranks on 1 node, up \d+ s, last progress \d s ago"
    assert re.match(rf"{title}\nranks +host +waiting +now\n", text)
    assert re.search(r"(?m)^1 +\S+ +\d+% +(runs|waits in all_reduce,) at \S*looping.py:\d+", text)
    (found,) = json.loads(status(processes, "--json", job))
    assert [(each["rank"], each["pid"]) for each in found["ranks"]] == [
        (rank, process.pid) for rank, process in enumerate(ranks)
    ]
    Path("end").touch()
    assert [process.succeeds() for process in ranks] == [""] * 3


def test_two_jobs_stuck_outside_collectives_then_stopped_and_killed(processes):
    first = processes.ranks(LOOPING, 2, "asleep")
    second = processes.ranks(LOOPING, 3, "asleep", **with_id("second"))
    ready(5)
    job = with_id("second")["PBS_JOBID"]
    jobs = {each["ranks"][0]["pid"]: each for each in json.loads(status(processes, "--json"))}
    assert [jobs[ranks[0].pid]["job"] for ranks in (first, second)] == [None, job]
    assert re.search(
        r"\n0-2 +\S+ +0% +runs at \S+ in read_shard, from \S+\n$", status(processes, job)
    )
    os.kill(second[0].pid, signal.SIGSTOP)
    assert re.search(r"\n1-2 .* runs at .*\n0 .* does not answer", status(processes, job))
    for process in second:
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    assert f"job {job} has no rank on" in processes.start("mlenv", "status", job).fails()


@pytest.mark.parametrize(
    "launcher",
    [
        f"{WARM_PYTHON} {Path(PYTHON).with_name('torchrun')} --standalone --nproc-per-node=2",
        "mlenv run -n 2",
    ],
    ids=["torchrun", "mlenv"],
)
def test_under_a_launcher(processes, launcher):
    processes.start(*shlex.split(launcher), "--no-python", WARM_PYTHON, LOOPING, "asleep")
    assert "2 ranks on 1 node" in status(processes, ready(2))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_is_refused(processes):
    processes.ranks(LOOPING, 2, "asleep", **with_id("mine"))
    output = processes.start(PYTHON, PROGRAMS / "other_user.py", ready(2)).succeeds()
    assert "is another user's" in output and output.endswith("status 1\ngot b''\ngot b''\n")


def test_it_imports_no_torch(processes):
    source = "import sys, mlenv.cli; mlenv.cli.main(['status']); print('torch' in sys.modules)"
    assert processes.python(source).succeeds().endswith("False\n")


@pytest.mark.cluster
def test_a_slurm_job_from_the_login_node_and_from_its_own(cluster):
    options = ("-w", "node02,node03", "-N2", "--ntasks-per-node=2", "-n4")
    cluster("login", "srun", *options, WARM_PYTHON, LOOPING, "slow", 2)
    job = ready(4)

    def asked(host, *arguments):
        return cluster(host, "mlenv", "status", *arguments).succeeds(30)

    text = eventually(lambda: "wait for rank 2." in (text := asked("login", job)) and text)
    assert text.startswith(f"job {job}: 4 ranks on 2 nodes") and re.search(r"\n2 +node03 ", text)
    (found,) = json.loads(asked("node02", "--json"))
    assert [each["host"] for each in found["ranks"]] == ["node02"] * 2 + ["node03"] * 2
    first = int(Path("pid-of-rank-0").read_text())
    assert found["ranks"][0]["pid"] == first
    os.kill(first, signal.SIGSTOP)
    for host in ("login", "node02", "node03"):
        (seen,) = json.loads(asked(host, job, "--json"))
        assert [each["state"] == "silent" for each in seen["ranks"]] == [True, False, False, False]
    os.kill(first, signal.SIGCONT)
    assert "no job of yours has a rank on node01" in cluster("node01", "mlenv", "status").fails()
    assert "Slurm says" in cluster("login", "mlenv", "status", "987654").fails()


def thousand(share_of):
    return [
        Status(
            rank, f"node{rank // 8}", 1, State.RUNS, f"model.py:{rank % 97}", share=share_of(rank)
        )
        for rank in range(1000)
    ]


@pytest.mark.parametrize(
    ("slow", "last"),
    [
        ([], "other places"),
        ([77], "The others wait for rank 77."),
        (range(80, 88), "The others wait for node10 (ranks 80-87)."),
        ([5, 500], "other places"),
    ],
)
def test_a_thousand_ranks_are_a_screenful(slow, last):
    lines = render(thousand(lambda rank: 0.02 if rank in slow else 0.7), "7").splitlines()
    assert len(lines) <= 16 and max(map(len, lines)) <= 100 and lines[-1].endswith(last)
    assert all(any(re.match(rf"{rank} .* 2%", line) for line in lines) for rank in slow)


@pytest.mark.parametrize("places", [1, 40])
def test_the_awaited_rank_has_a_row_of_its_own(places):
    chance, named = random.Random(0), 0
    for size in chance.choices([3, 4, 5, 60], k=400):
        slow = chance.randrange(size)
        shares = chance.choices([0.25, 0.5, 0.75, 1.0], k=size)
        shares[slow] = chance.choice([0.0, 0.25])
        text = render(
            [
                Status(rank, "node", 1, State.RUNS, f"model.py:{rank % places}", share=share)
                for rank, share in enumerate(shares)
            ]
        )
        if text.endswith(f"wait for rank {slow}."):
            named += 1
            assert re.search(rf"(?m)^{slow} +node +{shares[slow]:.0%} ", text), text
    assert named > 100
