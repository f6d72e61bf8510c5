"""This release beside the earlier ones, whose code comes from the project's git history."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from support import PROBE, PYTHON, ROOT, TESTS, WARM_PYTHON, line_of

import mlenv
from mlenv import env

COMMITS = {"0.1.0": "660019a", "0.2.0": "5c78734", "0.3.0": "240581d"}
PICKLING, STOPPING = (TESTS / "programs" / f"{n}.py" for n in ("pickling_own", "stopping_mixed"))


def source_of(release):
    """Return a directory for PYTHONPATH."""
    command = ["git", "archive", COMMITS[release], "mlenv"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    Path(release).mkdir()
    subprocess.run(["tar", "x", "-C", release], input=archive.stdout, check=True)
    return os.path.abspath(release)


def old_and_new_rank(processes, program, release, old_rank):
    port, paths = env.get_random_port(), {old_rank: source_of(release), 1 - old_rank: ""}
    return [processes.rank(program, n, 2, port, PYTHONPATH=path) for n, path in paths.items()]


@pytest.mark.parametrize("old_rank", [0, 1])
def test_a_rank_of_0_1_is_refused_with_both_versions(processes, old_rank):
    _, new = old_and_new_rank(processes, PROBE, "0.1.0", old_rank)
    assert f"runs mlenv 0.1.0, which cannot meet mlenv {mlenv.__version__}" in new.fails()


@pytest.mark.parametrize("old_rank", [0, 1])
def test_a_rank_of_0_2_is_met_with_a_warning(processes, old_rank):
    old, new = old_and_new_rank(processes, PROBE, "0.2.0", old_rank)
    old.succeeds()
    assert "another release of mlenv" in new.succeeds()


@pytest.mark.parametrize("old_rank", [0, 1])
def test_a_rank_of_0_3_takes_a_full_part(processes, old_rank):
    ranks = old_and_new_rank(processes, STOPPING, "0.3.0", old_rank)
    assert [rank.succeeds() for rank in ranks] == [
        f"{release} {{'rank': 1}} enough on rank 1\n" for release in ("0.3.0", mlenv.__version__)
    ]


def test_a_node_of_0_3_restarts_along_with_this_one(processes):
    flags = f"-n1 --nnodes=2 --max-restarts=1 --rdzv-endpoint=127.0.0.1:{env.get_random_port()}"
    fails_once = "[ $RANK$TORCHELASTIC_RESTART_COUNT != 00 ]"
    nodes = [
        processes.start(
            *(PYTHON, "-m", "mlenv", "run", *flags.split(), f"--node-rank={number}"),
            *("--no-python", "sh", "-c", fails_once),
            variables={"PYTHONPATH": path},
        )
        for number, path in enumerate((source_of("0.3.0"), ""))
    ]
    assert all("restart 1 of 1: rank 0 on" in node.succeeds() for node in nodes)


@pytest.mark.parametrize("release", COMMITS)
def test_what_a_release_has_pickled_still_loads(processes, release):
    old = processes.start(WARM_PYTHON, PICKLING, variables={"PYTHONPATH": source_of(release)})
    assert old.succeeds() == f"{release}\n"

    def load(name):
        return pickle.loads(Path(name).read_bytes())

    assert load("topology") == env.topology()
    assert load("context") == env.init()
    assert load("context").device == torch.device("cpu")
    if release != "0.1.0":
        assert load("variable").get() == 0.5
        assert repr(load("variable")).endswith(f"{line_of(PICKLING, 'env.declare')}>")
