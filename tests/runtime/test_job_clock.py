import os
import time
from pathlib import Path

import pytest
from support import PYTHON, eventually

from mlenv import env
from mlenv.runtime import slurm_job


@pytest.fixture
def squeue(tmp_path):
    """A stand-in, for the failures that the real one does not show on demand."""

    def install(body):
        Path("squeue").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n{body}\n')
        Path("squeue").chmod(0o755)
        os.environ.update(PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_JOB_ID="7")

    return install


def test_no_job_has_no_clock():
    assert (env.get_job_end_time(), env.get_time_left()) == (None, None)


@pytest.mark.parametrize(
    ("body", "text", "end"),
    [
        ("echo 2000 10:00", "1000", 2000),
        ("echo 99999999999 UNLIMITED", "1000", None),
        ("exit 1", "1000", 1000),
        ("exit 1", "soon", None),
        ("exit 1", str(5 + 365 * 86400), None),
    ],
)
def test_squeue_comes_before_the_variable(squeue, body, text, end):
    squeue(body)
    os.environ.update(SLURM_JOB_START_TIME="5", SLURM_JOB_END_TIME=text)
    assert (env.get_job_end_time(), env.get_time_left()) == (end, end and 0)


def test_the_ranks_of_a_large_job_do_not_all_ask_at_once(squeue):
    squeue("echo 2000")
    os.environ.update(SLURM_JOB_END_TIME="1000", RANK="7", WORLD_SIZE="100000000")
    assert env.get_job_end_time() == 1000 and not Path("calls").exists()


@pytest.mark.parametrize(
    ("body", "end"),
    [
        ("echo 2000; echo 1000", 1000),
        ("echo 2030-01-02T03:04:05", time.mktime((2030, 1, 2, 3, 4, 5, 0, 0, -1))),
        ("echo NONE", None),
        ("exit 1", None),
        ("exec sleep 600", None),
    ],
)
def test_squeue_is_asked_once(squeue, monkeypatch, body, end):
    if "sleep" in body:
        monkeypatch.setattr(slurm_job, "SQUEUE_TIME_LIMIT", 1)
    squeue(body)
    assert [env.get_job_end_time() for _ in range(3)] == [end] * 3
    assert Path("calls").read_text() == "-h -j 7 -o %e %l\n"


def test_an_extended_job_is_noticed_and_a_failure_keeps_the_last_answer(squeue, monkeypatch):
    monkeypatch.setattr(slurm_job, "CACHE_SECONDS", 0.3)
    for body, end in (("echo 1000", 1000), ("echo 2000", 2000)):
        squeue(body)
        eventually(lambda end=end: env.get_job_end_time() == end)
    squeue(f"echo >>{Path.cwd()}/failures; exit 1")
    Path("failures").touch()
    eventually(lambda: env.get_job_end_time() != 2000 or len(Path("failures").read_text()) >= 2)
    assert env.get_job_end_time() == 2000


def test_a_later_call_does_not_wait_for_the_controller(squeue):
    slurm_job._end_times["7"] = 0, 500
    squeue("until [ -e go ]; do sleep 0.05; done; echo 2000")
    assert [env.get_job_end_time() for _ in range(100)] == [500] * 100
    Path("go").touch()
    eventually(lambda: env.get_job_end_time() == 2000)
    assert len(Path("calls").read_text().splitlines()) == 1


@pytest.mark.cluster
def test_time_left_under_slurm(cluster):
    program = "import mlenv; print(mlenv.get_time_left())"
    job = cluster("login", "srun", "-Q", "-t", "10", PYTHON, "-c", program)
    assert 400 < float(job.succeeds()) <= 600
    assert cluster("login", "srun", "-Q", PYTHON, "-c", program).succeeds() == "None\n"


@pytest.mark.cluster
def test_a_raised_time_limit_outranks_the_variable(cluster):
    task = "export SLURM_JOB_END_TIME=$(date +%s); scontrol update job=$SLURM_JOB_ID TimeLimit=60"
    task += f"; {PYTHON} -c 'import mlenv; print(mlenv.get_time_left())'"
    assert 3400 < float(cluster("login", "srun", "-Q", "-t1", "sh", "-c", task).succeeds()) <= 3600
