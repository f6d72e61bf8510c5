"""The plugin as users meet it: through a pytest of its own."""

import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from support import PYTHON, TORCHS_CHATTER

from mlenv import env

PROGRAMS = Path(__file__).parent / "programs"


COUNTS_ITS_CALLS = """
def note(line):
    with open("calls", "a") as file:
        print(line, file=file)

def pytest_runtest_logreport(report):
    note(f"{report.head_line} {report.when}")

def pytest_sessionfinish():
    note("finish")

def pytest_terminal_summary():
    note("summary")
"""


@pytest.mark.parametrize(
    "options", [("--import-mode=importlib",), ("-n", "2", "--cov-branch")], ids=["own", "xdist"]
)
def test_a_users_suite(processes, options):
    shutil.copy(PROGRAMS / "suite.py", "test_suite.py")
    shutil.copy(PROGRAMS / "library.py", "library.py")
    Path(".env").write_text("MASTER_PORT=1234")
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    variables = {"COLUMNS": 200, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    coverage = ("--cov=library", "--cov-report=json")
    command = (PYTHON, "-m", "pytest", "--strict-markers", "-rA", *coverage, *options)
    output = processes.start(*command, variables=variables).fails()

    assert "1 failed, 11 passed, 2 skipped, 1 error" in output, output
    ran = {f"ran-{w}-{r}-of-{size}" for w in "ab" for size in (1, 3) for r in range(size)}
    assert {path.name for path in Path().glob("ran-*")} == ran
    assert "test_arguments[world3-a]" in output or "test_arguments[a-world3]" in output
    assert "test_assertion - [rank 1] assert [41] == [0]" in output
    assert re.findall(r"log of rank (\d) -+\n.*mine: logged", output) == ["0"]
    assert re.findall(r"log of rank (\d) -+\n.*mine: everyone", output) == ["0", "1"]
    assert "not today" in output
    assert re.search(r"test_suite.py:\d+: NCCL needs a GPU", output)
    assert json.loads(Path("coverage.json").read_text())["totals"]["percent_covered"] == 100


TWO_TESTS = """
import logging, pytest

def test_plain(cache):
    cache.set("kept", 1)
    logging.warning("for the file")

@pytest.mark.distributed
def test_marked(cache):
    assert cache.get("kept", None) == 1
    print("from a rank")
"""


def test_files_and_reports_are_written_once(users_pytest):
    Path("conftest.py").write_text(COUNTS_ITS_CALLS)
    Path("test_user.py").write_text(TWO_TESTS)
    files = ("--junitxml=report.xml", "-ojunit_logging=all", "--log-file=log", "--basetemp=base")
    assert users_pytest(*files, "--cache-clear", "--", "test_user.py").outcomes == ["passed"] * 2

    phases = [f"test_{t} {p}" for t in ("plain", "marked") for p in ("setup", "call", "teardown")]
    assert Path("calls").read_text().splitlines() == [*phases, "finish", "summary"]
    _, marked = ElementTree.parse("report.xml").iter("testcase")
    assert marked.find("system-out").text.count("from a rank") == 2
    assert Path("log").read_text().endswith("for the file\n")


def test_without_capture_the_ranks_print_only_what_the_test_does(users_pytest, capsys):
    Path("test_user.py").write_text(TWO_TESTS)
    assert users_pytest("-qs").outcomes == ["passed"] * 2
    output = TORCHS_CHATTER.sub("", capsys.readouterr().out)
    assert output.startswith(".from a rank\nfrom a rank\n.\n2 passed")


def test_the_plugin_can_be_named_where_it_is_not_installed(processes):
    Path("test_user.py").write_text(TWO_TESTS)
    command = (PYTHON, "-m", "pytest", "-Werror", "-p", "mlenv.testing.plugin")
    output = processes.start(*command, variables={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).succeeds()
    assert "2 passed" in output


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
