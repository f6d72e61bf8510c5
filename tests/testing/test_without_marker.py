"""`run_distributed_test()`."""

import json
import logging
import random
import re
import sys
import threading
import time
import unittest
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import PYTHON

from mlenv import SpawnError, env
from mlenv.testing import forking, run_distributed_test

PROGRAMS = Path(__file__).parent / "programs"
either_way = pytest.mark.parametrize("method", [None, "forkserver"])


class OwnWarning(UserWarning): ...


def warn():
    if env.get_rank() == 1:
        warnings.warn("careful", OwnWarning, stacklevel=1)


def test_arguments_and_results():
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


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


def test_the_ranks_have_every_change(caplog):
    def look():
        return json.load(), draw(), torch.is_grad_enabled(), logging.root.level

    caplog.set_level(logging.DEBUG)
    torch.manual_seed(3), random.seed(3), np.random.seed(3)
    with mock.patch("json.load", return_value="fake"), torch.no_grad():
        assert run_distributed_test(look) == [look()] * 2


def has_patch(**options):
    with mock.patch.object(json, "patched", create=True):
        return run_distributed_test(lambda: hasattr(json, "patched"), 1, **options) == [True]


def test_beside_a_thread_of_autograd_the_ranks_are_those_of_spawn():
    """The thread stands in for the one that torch starts for a GPU."""
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, args=[120])
    thread.start()
    Path(f"/proc/self/task/{thread.native_id}/comm").write_text("pt_autograd_0")
    try:
        assert not has_patch()
    finally:
        stop.set()
        thread.join(30)


def test_after_a_gpu_has_started_the_ranks_are_those_of_spawn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert not has_patch()


def test_only_gloo_on_linux_is_forked(monkeypatch):
    assert has_patch() and not has_patch(backend="cpu:gloo")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not forking.can_fork("gloo")


@pytest.mark.gpu
def test_ranks_can_go_backward_after_the_caller_has():
    def backward():
        torch.ones(1, requires_grad=True).sum().backward()

    backward()
    assert run_distributed_test(backward) == [None, None]


def test_a_fork_does_not_hang_after_threads_a_backward_pass_or_the_compiler(processes):
    command = (PYTHON, "-Walways:This process", PROGRAMS / "forks_after_work.py", "eager")
    assert "Warning" not in processes.start(*command).succeeds()


@either_way
def test_warnings_come_back_and_follow_the_filters(method):
    with pytest.warns(OwnWarning, match="careful"):
        run_distributed_test(warn, start_method=method)
    with warnings.catch_warnings():
        warnings.simplefilter("error", OwnWarning)
        with pytest.raises((SpawnError, OwnWarning), match="careful"):
            run_distributed_test(warn, start_method=method)
        warnings.filterwarnings("ignore", module=re.escape(__name__))
        assert run_distributed_test(warn, start_method=method) == [None, None]


def test_an_exception_in_a_ranks_thread_is_not_lost():
    def work():
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

    with pytest.warns(pytest.PytestUnhandledThreadExceptionWarning, match="ZeroDivisionError"):
        run_distributed_test(work, 1)


@either_way
def test_a_failed_assert_shows_its_values(method, monkeypatch):
    def work():
        assert env.get_rank() == 0

    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # a rank could import this module
    with pytest.raises(SpawnError, match="Rank 1 raised AssertionError: assert 1 == 0"):
        run_distributed_test(work, start_method=method)


@pytest.mark.parametrize("kind", [pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest])
def test_a_ranks_skip_becomes_the_tests(kind):
    def work():
        if env.get_rank() == 1:
            raise kind("not today")

    with pytest.raises(kind, match="not today"):
        run_distributed_test(work)


def test_a_skip_hides_no_failure():
    def work():
        time.sleep(0.3) if env.get_rank() else pytest.skip("not today")
        raise KeyError

    with pytest.raises(SpawnError, match=r"(?s)^Rank 1 raised KeyError.*0 had skipped: not today$"):
        run_distributed_test(work)


@pytest.mark.parametrize(("everyone", "ranks"), [(False, ["0"]), (True, ["0", "1"])])
def test_whose_log_records_are_shown(capsys, everyone, ranks):
    run_distributed_test(lambda: logging.getLogger("mine").info("hi"), log_from_all_ranks=everyone)
    assert sorted(re.findall(r"\[rank (\d)\].*mine: hi", capsys.readouterr().err)) == ranks
