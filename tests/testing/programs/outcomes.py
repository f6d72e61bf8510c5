"""A user's tests, run under `-W error` with and without the marker.

Each name begins with the outcome that is right.
"""

import functools
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import types
import unittest
import warnings
from unittest import mock

import numpy as np
import pytest
import service
import torch

# What a failure shows


def test_failed_with_the_item_that_differs():
    assert [1, 2, 3] == [1, 5, 3]


def test_failed_with_the_projects_own_comparison():
    assert service.Client() == service.Client()


def test_failed_with_a_chain_of_errors():
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("später \N{SNOWMAN}") from error


def test_failed_by_exiting():
    sys.exit(0)


@pytest.fixture
def broken():
    raise OSError("no data")


def test_error_in_a_fixture(broken): ...


@pytest.fixture
def untidy():
    yield
    raise OSError("cannot clean up")


def test_error_in_a_teardown(untidy): ...


def test_error_for_an_unknown_fixture(unknown): ...


# Skips and expected failures


def test_skipped_inside():
    pytest.skip("not today")


@pytest.mark.skipif("sys.maxsize > 0", reason="by a mark")
def test_skipped_by_a_mark(): ...


@pytest.mark.skipped_by_hook
def test_skipped_by_a_hook(): ...


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfailed_as_expected():
    raise KeyError


@pytest.mark.xfail(raises=KeyError)
def test_failed_otherwise_than_expected():
    raise ValueError


@pytest.mark.xfail(strict=True, reason="known")
def test_failed_by_passing(): ...


@pytest.mark.xfail(run=False)
def test_xfailed_without_running():
    os._exit(1)


# Warnings


class OwnWarning(UserWarning): ...


@pytest.mark.parametrize("category", [DeprecationWarning, OwnWarning])
def test_failed_by_a_warning(category):
    warnings.warn("careful", category, stacklevel=1)


@pytest.mark.filterwarnings("ignore:care:UserWarning")
def test_passed_with_an_ignored_warning():
    warnings.warn("careful", OwnWarning, stacklevel=1)


@pytest.mark.filterwarnings("default")
def test_passed_with_a_shown_warning():
    warnings.warn("for the summary", OwnWarning, stacklevel=1)


def test_passed_with_a_recorded_warning(recwarn):
    warnings.warn("expected", OwnWarning, stacklevel=1)
    assert len(recwarn) == 1


def test_failed_by_a_thread():
    thread = threading.Thread(target=lambda: 1 / 0, name="divider")
    thread.start()
    thread.join()


def test_failed_by_an_unclosed_file():
    open(__file__)  # noqa: SIM115


def test_failed_by_returning():
    return False


# Output and log records


def test_passed_with_capsys(capsys):
    print("text")
    assert capsys.readouterr() == ("text\n", "")


def test_passed_with_capfd(capfd):
    os.write(2, b"text")
    logging.getLogger("library").warning("no output")
    assert capfd.readouterr() == ("", "text")


def test_passed_with_text_that_has_no_encoding():
    print("\udcff")


def test_passed_with_caplog(caplog):
    logging.getLogger("library").info("below the level")
    logging.getLogger("library").warning("heard")
    assert caplog.messages == ["heard"]


@pytest.fixture
def verbose(caplog):
    caplog.set_level(logging.DEBUG, "library")


def test_failed_by_a_loggers_level(verbose):
    assert logging.getLogger("library").level != logging.DEBUG


@pytest.mark.quiet
def test_failed_by_a_hook_that_reads_its_output():
    print("text", file=sys.stderr)


def test_passed_with_a_property(record_property):
    record_property("loss", 0.5)


# Patches


def fake(*_):
    return "fake"


@pytest.fixture
def by_monkeypatch(monkeypatch):
    monkeypatch.setattr("service.upload", fake)
    monkeypatch.setitem(service.LIMITS, "batch", 2)
    monkeypatch.setattr(json, "dumps", fake)


@pytest.fixture
def by_mock():
    with (
        mock.patch("service.upload", autospec=True, return_value="fake"),
        mock.patch.dict("service.LIMITS", batch=2),
        mock.patch("json.dumps", return_value="fake"),
    ):
        yield


@pytest.mark.parametrize("fixture", ["by_monkeypatch", "by_mock"])
def test_passed_with_patches(request, fixture):
    request.getfixturevalue(fixture)
    assert (service.publish(), json.dumps(1), service.LIMITS) == ("fake", "fake", {"batch": 2})


@mock.patch("service.upload")
def test_passed_with_a_decorators_mock(upload):
    service.publish()
    upload.assert_called_once()


@functools.cache
def settings():
    return types.SimpleNamespace(lock=None)


@pytest.fixture
def out_of_reach(monkeypatch):
    monkeypatch.setattr(settings(), "lock", threading.Lock())
    monkeypatch.setitem(sys.modules, "uploader", types.ModuleType("uploader"))


def test_passed_with_what_cannot_be_pickled(out_of_reach):
    assert not settings().lock.locked() and __import__("uploader")


@pytest.mark.patched_by_hook
def test_passed_with_the_patches_of_conftest():
    assert service.SET_ON_IMPORT and service.publish() == "the hook's"


def test_passed_with_an_option(pytestconfig):
    assert pytestconfig.getoption("--size") == 7


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.fixture
def seed():
    def seed():
        torch.manual_seed(3), random.seed(3), np.random.seed(3)

    seed()
    return seed


def test_passed_with_seeds(seed):
    first = draw()
    seed()
    assert first == draw()


@pytest.fixture
def on_meta():
    with torch.no_grad(), torch.device("meta"):
        yield


def test_passed_with_torchs_modes(on_meta):
    assert torch.ones(1).is_meta and not torch.is_grad_enabled()


def test_passed_with_temporary_directories(tmp_path, tmpdir, tmp_path_factory):
    assert tmp_path == tmpdir and not list(tmp_path.iterdir())
    assert tmp_path_factory.mktemp("data", numbered=False).is_dir()


# Kinds of test


class TestClass:
    @classmethod
    def setup_class(cls):
        cls.size = 5

    class TestInner:
        def test_failed_in_an_inner_class(self):
            assert self is None

    def test_passed_with_a_wider_scope(self):
        assert self.size == 5


class Case(unittest.TestCase):
    def setUp(self):
        self.size = 5

    def test_failed_as_a_unittest(self):
        self.assertEqual(self.size, 6)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has no subtests")
def test_failed_by_a_subtest(subtests):
    for number in range(2):
        with subtests.test(number=number):
            assert number == 1


@pytest.mark.parametrize("_", ["a::b[c] -k 'd' $(e)\n\N{SNOWMAN}"])
def test_passed_with_an_odd_id(_): ...


# Processes and signals


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_passed_with_a_child_that_is_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(60)))
    child.start()
    assert started.wait(30)
    child.terminate()
    child.join(30)
    assert child.exitcode == -signal.SIGTERM


def test_passed_with_a_handler_that_calls_the_earlier_one():
    calls = []

    def handler(*arguments):
        calls.append(earlier(*arguments) if callable(earlier) else None)

    earlier = signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)
    assert len(calls) == 1
