"""Nodes that meet, but are not one job, are refused before any rank runs."""

import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, WARM_RUN, eventually, free_port

import mlenv

TRAIN = "import os, sys; print('ran', os.environ['WORLD_SIZE'], *sys.argv[1:])\n"


@pytest.fixture
def node(processes):
    """Starts a node in a directory of its own, with `source` as its train.py."""
    port = free_port()

    def start(number, words, source=TRAIN, **variables):
        folder = Path(f"node{number}")
        (folder / "package").mkdir(parents=True, exist_ok=True)
        for name in ("train.py", "other.py", "package/train.py"):
            (folder / name).write_bytes(source.encode())
        variables |= {"NNODES": 2, "NODE_RANK": number}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return processes.start(*f"{WARM_RUN} -n1 {words}".split(), variables=variables, cwd=folder)

    return start


def test_different_commands_are_refused_without_nnodes(node):
    jobs = [node(number, f"train.py 0.{number}") for number in (0, 1)]
    for number, job in enumerate(jobs):
        assert re.search(r"commands differ.*--standalone.*--nnodes 2", job.fails())
        assert f"This node runs: train.py 0.{number}" in job.output
        assert "ran" not in job.output.split()


def test_with_nnodes_each_node_may_have_its_own_arguments_and_script(node):
    jobs = [node(0, "--nnodes=2 train.py a"), node(1, "--nnodes=2 other.py b", TRAIN + "pass")]
    assert [job.succeeds() for job in jobs] == ["ran 2 a\n", "ran 2 b\n"]


@pytest.mark.parametrize(
    ("words", "name"),
    [("train.py", "train.py"), ("--nnodes=2 -m package.train", "package.train (train.py)")],
)
@pytest.mark.shipped_default
def test_a_stale_copy_of_the_script_is_refused(node, words, name):
    for job in [node(0, words), node(1, words, TRAIN + "pass")]:
        assert f"copies of {name} differ" in job.fails() and "(node 1)" in job.output
        assert "ran" not in job.output.split()


def test_a_copy_with_other_line_ends_is_the_same_script(node):
    jobs = [node(0, "train.py"), node(1, "train.py", "\ufeff" + TRAIN.replace("\n", "\r\n"))]
    assert [job.succeeds() for job in jobs] == ["ran 2\n"] * 2


def test_a_newcomer_is_held_to_the_script_as_it_is_now_and_harms_nobody(node):
    waits = TRAIN + "import time\nwhile os.environ['WORLD_SIZE'] == '1': time.sleep(0.05)\n"
    words = "--nnodes=1:2 --rdzv-conf=last_call_timeout=0.1 train.py"
    first = node(0, words, waits)
    eventually(lambda: first.output == "ran 1\n")
    Path("node0/train.py").write_text(TRAIN)
    assert "copies of train.py differ" in node(1, words, waits).fails()
    assert first.output == "ran 1\n"
    assert node(1, words).succeeds() == "ran 2\n"
    assert first.succeeds().endswith("ran 2\n")


@pytest.mark.parametrize("other", [0, 1])
def test_a_node_of_another_release_is_refused_with_both_named(node, other):
    shutil.copytree(ROOT / "mlenv", "later/mlenv")
    with open("later/mlenv/core/__init__.py", "a") as file:
        file.write("RELEASE = '99.0'\n")
    paths = {other: Path("later").resolve(), 1 - other: ROOT}
    for job in [node(number, "train.py", PYTHONPATH=path) for number, path in paths.items()]:
        assert "differ in their release" in job.fails()
        assert "99.0 on " in job.output and f"{mlenv.__version__} on " in job.output


@pytest.mark.cluster
def test_a_sweep_under_one_srun_is_refused(cluster):
    Path("trial.py").write_text(TRAIN)
    agent = f"exec {WARM_RUN} -n2 trial.py 0.$SLURM_PROCID"
    output = cluster("login", "srun", "-N2", "sh", "-c", agent).fails()
    assert output.count("commands differ: one on node0") == 2 and "ran" not in output.split()
