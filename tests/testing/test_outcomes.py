"""A marked test ends as it would without the marker. The cases are in programs/outcomes.py."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import PYTHON, line_of

PROGRAMS = Path(__file__).parent / "programs"


def outcome_of(case):
    ends = {"failure": "failed", "skipped": "skipped", "error": "error"}
    return next((ends[child.tag] for child in case if child.tag in ends), "passed")


def test_warnings_skips_effects_workers_and_hangs(processes):
    shutil.copy(PROGRAMS / "outcomes.py", "test_user.py")
    shutil.copy(PROGRAMS / "service.py", "service.py")
    command = (PYTHON, "-m", "pytest", "-W", "error", "--junitxml=report.xml")
    run = processes.start(*command)
    assert run.wait(400) == 1, run.output
    cases = {case.get("name"): case for case in ElementTree.parse("report.xml").iter("testcase")}

    def message(name):
        return cases[f"test_failed_{name}"].find("failure").text

    wrong = [name for name, case in cases.items() if outcome_of(case) != name.split("_")[1]]
    assert not wrong and len(cases) > 45, run.output
    assert "Rank 1 raised DeprecationWarning" in message("by_a_warning[DeprecationWarning]")
    assert run.output.count("FutureWarning: for the summary") == 1
    assert "ZeroDivisionError" in message("by_a_thread")
    assert "ResourceWarning" in message("by_an_unclosed_file")
    assert message("after_a_skip[skip]").startswith("Rank 1 raised KeyError")
    assert message("after_a_skip[skip]").endswith("Rank 0 had skipped: not today")
    assert message("late_while_another_rank_waits").startswith("Rank 2 raised AssertionError")
    assert "raised AssertionError" in message("after_collectives_of_the_others")
    for kind in ("mock", "autospec", "assigned", "module", "lock"):
        refusal = message(f"for_an_effect_that_cannot_travel[{kind}]")
        assert re.match(
            r"The fixture 'no_uploads' has changed (service.upload|sys.modules)", refusal
        )
    assert "'dry_run' has changed a SimpleNamespace.dry_run" in message(
        "for_an_object_out_of_reach"
    )

    hang = message("by_hanging").splitlines()
    assert hang[0].endswith(f"Rank 1 stood at {line_of('test_user.py', 'sleep(600)')} in stuck.")
    assert "Ranks 0, 2:" in hang and len(hang) <= 16, hang


OWN_MARKER = """
import os
import pytest

PYTEST = os.getpid()

@pytest.mark.distributed
def test_bare():
    assert os.getpid() == PYTEST

@pytest.mark.distributed(num_gpus=2)
def test_with_its_own_option():
    assert os.getpid() == PYTEST

@pytest.mark.distributed(world_size=[2, 4])
def test_with_an_option_like_ours():
    assert os.getpid() == PYTEST
"""
ON_RANKS = """
import pytest
from mlenv import env

@pytest.mark.distributed
@pytest.mark.mlenv_distributed(world_size=[3])
def test_ours():
    assert env.get_world_size() == 3

@pytest.mark.distributed(world_size=2)
def test_unclear(): ...
"""
UNREGISTERED = """
import pytest

def test_plain(): ...

@pytest.mark.distributed(num_gpus=2)
def test_with_its_own_option(): ...
"""
IN_CONFTEST = """
def pytest_configure(config):
    config.addinivalue_line("markers", "distributed(num_gpus): needs several GPUs")
"""
IN_SETTINGS = "[pytest]\nmarkers =\n    distributed: run distributed\n"


def run_pytest(processes, **files):
    for name, text in files.items():
        Path(f"{name}.ini" if name == "pytest" else f"{name}.py").write_text(text)
    run = processes.start(PYTHON, "-m", "pytest", "--strict-markers", "-W", "error")
    run.wait()
    return run.output


@pytest.mark.parametrize("registration", [{"conftest": IN_CONFTEST}, {"pytest": IN_SETTINGS}])
def test_a_projects_own_marker_is_left_alone(processes, registration):
    output = run_pytest(processes, test_own=OWN_MARKER, **registration)
    assert " 3 passed in " in output, output


def test_beside_a_projects_marker_ours_has_its_long_name(processes):
    output = run_pytest(processes, test_both=ON_RANKS, pytest=IN_SETTINGS)
    assert " 1 passed, 1 error in " in output, output
    assert "distributed(world_size) may be mlenv's or the project's" in output


def test_an_unknown_option_fails_only_its_own_test(processes):
    output = run_pytest(processes, test_own=UNREGISTERED)
    assert " 1 passed, 1 error in " in output and "register it under `markers`" in output, output
