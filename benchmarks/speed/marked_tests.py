"""Seconds for a warm marked test on 2 ranks, and for the same through torch's `spawn`.

It prints both for a project of 10 tests, and for one of 5,000.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS_IN_FILE = 50
DEADLINE = 300

MEASURED = """
import pytest
import torch
import torch.distributed as dist

from mlenv import env


def all_reduce():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


def by_hand(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    all_reduce()
    dist.destroy_process_group()


@pytest.mark.parametrize("run", range(7))
@pytest.mark.distributed(world_size=2)
def test_ours(run):
    all_reduce()


@pytest.mark.parametrize("run", range(3))
def test_peer(run):
    torch.multiprocessing.spawn(by_hand, (env.get_random_port(),), 2)
"""
MEASURED_TESTS = 10
# A rank calls neither hook.
CLOCK = """
import time

starts = {}


def pytest_runtest_logstart(nodeid):
    starts[nodeid] = time.perf_counter()


def pytest_runtest_logfinish(nodeid):
    with open("times", "a") as file:
        print(nodeid, time.perf_counter() - starts[nodeid], file=file)
"""


def write_project(root: Path, tests: int) -> None:
    (root / "conftest.py").write_text(CLOCK)
    others = [f"def test_{number}(): ...\n" for number in range(tests - MEASURED_TESTS)]
    (root / "test_measured.py").write_text(MEASURED + "".join(others[:TESTS_IN_FILE]))
    for first in range(TESTS_IN_FILE, len(others), TESTS_IN_FILE):
        (root / f"test_other_{first}.py").write_text("".join(others[first : first + TESTS_IN_FILE]))


def warm_medians(tests: int) -> list[float]:
    times: dict[str, list[float]] = {"test_ours": [], "test_peer": []}
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_project(root, tests)
        for selection in ("not ours and not peer", ""):  # the first run fills pytest's cache
            command = (sys.executable, "-m", "pytest", "-k", selection)
            done = subprocess.run(command, cwd=root, capture_output=True, timeout=DEADLINE)
        if done.returncode:
            sys.exit(done.stdout.decode())
        for line in (root / "times").read_text().splitlines():
            test, seconds = line.split()
            times.get(test.partition("::")[2].partition("[")[0], []).append(float(seconds))
    return [statistics.median(times["test_ours"][1:]), statistics.median(times["test_peer"])]


if __name__ == "__main__":
    print(json.dumps({tests: warm_medians(tests) for tests in (10, 5000)}))
