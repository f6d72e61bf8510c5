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

COMMITS = {"0.1.0": "660019a", "0.2.0": "5c78734", "0.3.0": "240581d", "0.3.1": "88a9172"}
PICKLING = TESTS / "programs" / "pickling_own.py"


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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.1"])
@pytest.mark.parametrize("old_rank", [0, 1])
def test_a_rank_of_another_release_is_refused_with_both_names(processes, release, old_rank):
    old, new = old_and_new_rank(processes, PROBE, release, old_rank)
    refusal = f"runs mlenv 0.3.1 or earlier, which cannot meet mlenv {mlenv.__version__}"
    assert refusal in new.fails()
    if release != "0.1.0":
        assert refusal in old.fails()


@pytest.mark.parametrize("old_node", [0, 1])
def test_a_node_of_another_release_is_refused_with_both_names(processes, old_node):
    flags = f"-n1 --nnodes=2 --rdzv-endpoint=127.0.0.1:{env.get_random_port()}"
    nodes = [
        processes.start(
            *(WARM_PYTHON, Path(PYTHON).with_name("mlenv"), "run", *flags.split()),
            *(f"--node-rank={number}", "--no-python", "true"),
            variables={"PYTHONPATH": path},
        )
        for number, path in {old_node: source_of("0.3.1"), 1 - old_node: ""}.items()
    ]
    for node in nodes:
        assert f"release of mlenv: {mlenv.__version__} on " in node.fails()
        assert f"0.3.1 or earlier on node {old_node}" in node.output


@pytest.mark.parametrize("release", COMMITS)
def test_what_a_release_has_pickled_still_loads(processes, release):
    old = processes.start(WARM_PYTHON, PICKLING, variables={"PYTHONPATH": source_of(release)})
    assert old.succeeds().endswith(f"{release}\n")  # an earlier release may warn on today's torch

    def load(name):
        return pickle.loads(Path(name).read_bytes())

    assert load("topology") == env.topology()
    assert load("context") == env.init()
    assert load("context").device == torch.device("cpu")
    if release != "0.1.0":
        assert load("variable").get() == 0.5
        assert repr(load("variable")).endswith(f"{line_of(PICKLING, 'env.declare')}>")
