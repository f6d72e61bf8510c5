"""This release beside others: their pickles load, and their ranks are refused.

The code of each release has made its folder in pickles/. 0.1.0 had no `Variable`.
"""

import os
import pickle
import re

import pytest
import torch
from support import TESTS, script

import mlenv
from mlenv import env

PICKLES = TESTS / "pickles"
RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "0.5.0"]


def load(release, name):
    return pickle.loads((PICKLES / release / f"{name}.pickle").read_bytes())


def test_this_release_has_its_pickles():
    assert mlenv.__version__ in RELEASES, "add them with pickles/make.py"


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_topology_loads(release):
    stored = load(release, "topology")
    assert stored == env.topology()
    assert stored.sources["local_rank"] == "default"


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_context_loads(release):
    stored = load(release, "context")
    assert stored == env.init()
    assert stored.device == torch.device("cpu")


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_stored_variable_loads_and_reads_this_process(release):
    stored = load(release, "variable")
    assert re.fullmatch(r"<Variable LR, declared at \S+:\d+>", repr(stored))
    assert stored.get() == 0.5
    os.environ["LR"] = "0.25"
    assert stored.get() == 0.25


@pytest.mark.parametrize("other", [0, 1])
def test_a_rank_of_another_release_is_refused_with_both_names(processes, other):
    program = script(f"""
        import mlenv.core

        if mlenv.get_rank() == {other}:
            mlenv.core.RELEASE = "99.0"
        mlenv.init()
    """)
    for rank in processes.ranks(program, 2):
        error = rank.fails().partition("RendezvousError: ")[2]
        assert "99.0" in error and mlenv.__version__ in error, rank.output
