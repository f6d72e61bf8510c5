"""Whose `distributed` marker it is."""

from pathlib import Path

import pytest
from support import PYTHON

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
