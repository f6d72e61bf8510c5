"""The plugin as users meet it: through a pytest of its own."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import PYTHON

from mlenv import SpawnError, env
from mlenv.testing import run_distributed_test

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize(
    "options", [("--import-mode=importlib",), ("-n", "2", "--cov-branch")], ids=["own", "xdist"]
)
def test_a_users_suite(processes, options):
    shutil.copy(PROGRAMS / "suite.py", "test_suite.py")
    shutil.copy(PROGRAMS / "library.py", "library.py")
    Path(".env").write_text("MASTER_PORT=1234")
    variables = {"COLUMNS": 200, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    coverage = ("--cov=library", "--cov-report=json")
    command = (PYTHON, "-m", "pytest", "--strict-markers", "-rA", *coverage, *options)
    output = processes.start(*command, variables=variables).fails()

    assert "3 failed, 9 passed, 2 skipped, 2 xfailed, 1 error" in output, output
    ran = {f"ran-{w}-{r}-of-{size}" for w in "ab" for size in (1, 3) for r in range(size)}
    assert {path.name for path in Path().glob("ran-*")} == ran
    assert "test_arguments[world3-a]" in output or "test_arguments[a-world3]" in output
    assert "Rank 1 raised AssertionError: assert [41] == [0]" in output
    assert re.findall(r"\[rank (\d)\].*mine: logged", output) == ["0"]
    assert sorted(re.findall(r"\[rank (\d)\].*mine: everyone", output)) == ["0", "1"]
    for words in ("not today", "NCCL needs a GPU", "fixture 'lock' cannot", "fixture 'capsys' can"):
        assert words in output
    assert json.loads(Path("coverage.json").read_text())["totals"]["percent_covered"] == 100


def test_half_saved_coverage_is_left_alone(processes):
    """From Python 3.13 on, to open such a file draws a `ResourceWarning`."""
    shutil.copy(PROGRAMS / "cut_short.py", "test_cut_short.py")
    output = processes.start(PYTHON, "-m", "pytest", "--cov=.").succeeds()
    assert "1 passed in" in output, output


@pytest.mark.distributed(world_size=[2, 4])
def test_the_marker_gives_a_real_group():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == env.get_world_size() > 1


def test_run_distributed_test():
    port = env.get_random_port()
    results = run_distributed_test(
        lambda a, b: (a + b, env.get_master_addr(), env.get_master_port()),
        func_args=[1],
        func_kwargs={"b": 2},
        primary_addr="localhost",
        primary_port=port,
    )
    assert results == [(3, "localhost", port)] * 2
    with pytest.raises(SpawnError, match="Rank 0 raised Failed: on purpose"):
        run_distributed_test(lambda: pytest.fail("on purpose"), 1)
