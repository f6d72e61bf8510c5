"""A user's tests, run under `-W error`. Each name begins with the outcome that is right."""

import functools
import json
import random
import sys
import threading
import time
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import service
import torch
import torch.distributed as dist

from mlenv import env
from mlenv.testing import run_distributed_test

distributed = pytest.mark.distributed(time_limit=60)

# Warnings


class OwnWarning(UserWarning): ...


def warn(category=UserWarning):
    if env.get_rank() == 1:
        warnings.warn("careful", category, stacklevel=1)


@distributed
@pytest.mark.parametrize("category", [UserWarning, DeprecationWarning, OwnWarning])
def test_failed_by_a_warning(category):
    warn(category)


@distributed
@pytest.mark.filterwarnings("ignore:care:UserWarning")
def test_passed_with_an_ignored_warning():
    warn(OwnWarning)


@distributed
@pytest.mark.filterwarnings("default")
def test_passed_with_a_shown_warning():
    warnings.warn("for the summary", FutureWarning, stacklevel=1)


@distributed
def test_passed_with_an_expected_warning():
    with pytest.warns(OwnWarning):
        warnings.warn("expected", OwnWarning, stacklevel=1)


def test_passed_with_a_ranks_warning_expected_outside():
    with pytest.warns(OwnWarning, match="careful"):
        run_distributed_test(warn, func_args=[OwnWarning])


@distributed
def test_failed_by_a_thread():
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()


@distributed
def test_failed_by_an_unclosed_file():
    open(__file__)  # noqa: SIM115


@distributed
def test_failed_by_returning():
    return env.get_rank() == 7


# Skips


def backward(model):
    model(torch.ones(2)).sum().backward()


def ask_the_store(_):
    store = dist.TCPStore(env.get_master_addr(), env.get_master_port())
    store.get("never")


WAITS = {
    "collective": lambda _: dist.all_reduce(torch.ones(1)),
    "barrier": lambda _: env.barrier(),
    "value": lambda _: env.all_gather(1),
    "work": lambda _: dist.irecv(torch.ones(1), 0).wait(),
    "group": lambda _: dist.new_group([0, 1]),
    "store": ask_the_store,
}


@distributed
@pytest.mark.parametrize("wait", WAITS)
def test_skipped_while_a_rank_waits(wait):
    WAITS[wait](None) if env.get_rank() else pytest.skip("not today")


@distributed
@pytest.mark.filterwarnings("ignore")
def test_skipped_while_a_rank_waits_in_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    backward(model) if env.get_rank() else pytest.skip("not today")


@distributed
def test_skipped_by_all():
    pytest.skip("not today")


@distributed
@pytest.mark.parametrize("end", ["skip", "xfail"])
def test_failed_after_a_skip(end):
    if env.get_rank() == 0:
        getattr(pytest, end)("not today")
    time.sleep(0.5)
    raise KeyError


@pytest.mark.distributed(3)
def test_failed_late_while_another_rank_waits():
    if env.get_rank() == 0:
        pytest.skip("not today")
    if env.get_rank() == 1:
        dist.barrier()
    threading.Event().wait(2.5)
    raise AssertionError


@pytest.mark.distributed(3)
def test_failed_after_collectives_of_the_others():
    pair = dist.new_group([1, 2])
    if env.get_rank() == 0:
        pytest.skip("not today")
    for _ in range(25):
        time.sleep(0.1 * (env.get_rank() - 1))
        dist.barrier(pair)
    raise AssertionError


# Effects


def fake(*_):
    return "fake"


@pytest.fixture
def by_monkeypatch(monkeypatch):
    monkeypatch.setattr("service.upload", fake)
    monkeypatch.setattr(service.Client, "version", staticmethod(fake))
    monkeypatch.setattr(service.client, "send", fake)
    monkeypatch.setitem(service.LIMITS, "batch", 2)
    monkeypatch.setattr(service.options, "debug", True)
    monkeypatch.setattr(service, "HOOKS", [fake])
    monkeypatch.setattr(json, "load", fake)


@pytest.fixture
def by_mock():
    with (
        mock.patch.multiple("service", upload=fake, HOOKS=[fake]),
        mock.patch.object(service.Client, "version", staticmethod(fake)),
        mock.patch.object(service.client, "send", fake),
        mock.patch.dict("service.LIMITS", batch=2),
        mock.patch("service.options.debug", True),
        mock.patch("json.load", fake),
    ):
        yield


@pytest.fixture
def by_assignment():
    saved = service.upload, vars(service.Client)["version"], json.load
    service.upload, service.Client.version, json.load = fake, staticmethod(fake), fake
    service.client.send, service.LIMITS["batch"], service.options.debug = fake, 2, True
    service.HOOKS.append(fake)
    yield
    service.upload, service.Client.version, json.load = saved
    service.LIMITS["batch"], service.options.debug = 1, False
    del service.client.send, service.HOOKS[:]


@pytest.fixture(params=["by_monkeypatch", "by_mock", "by_assignment"])
def patched(request):
    request.getfixturevalue(request.param)


def check_patches():
    from service import LIMITS, Client, client, options

    calls = [service.publish, Client().version, client.send, *service.HOOKS, json.load]
    assert [call() for call in calls] == ["fake"] * 5
    assert LIMITS == {"batch": 2} and options.debug


@distributed
def test_passed_with_patches(patched):
    check_patches()


def test_passed_with_patches_and_no_marker(by_monkeypatch, monkeypatch):
    run_distributed_test(check_patches)
    monkeypatch.setattr(service, "upload", lambda: "the test's")
    assert run_distributed_test(service.publish, 1) == ["the test's"]


@pytest.fixture
def uploads(monkeypatch):
    calls = []
    monkeypatch.setattr(service, "upload", lambda: calls.append(env.get_rank()))
    return calls


@distributed
def test_passed_with_a_spy(uploads):
    service.publish()
    assert uploads == [env.get_rank()]


STATE = {"used": False}


@pytest.fixture
def in_this_module(monkeypatch):
    monkeypatch.setitem(STATE, "used", True)
    monkeypatch.setitem(WAITS, "unused", None)


@distributed
@mock.patch("service.upload")
def test_passed_with_a_decorators_mock(upload, in_this_module):
    service.publish()
    assert upload.call_count == 1 and STATE["used"]


@functools.cache
def settings():
    return types.SimpleNamespace(dry_run=False)


@pytest.fixture
def dry_run(monkeypatch):
    monkeypatch.setattr(settings(), "dry_run", True)


@distributed
def test_failed_for_an_object_out_of_reach(dry_run): ...


@pytest.fixture
def model(monkeypatch):
    with mock.patch("service.upload"):
        service.connect()
    made = torch.nn.Sequential(torch.nn.Linear(2, 2))
    monkeypatch.setattr(made[0], "forward", fake)
    return made


@distributed
def test_passed_with_a_value_that_leaves_no_effect(model, tmp_path):
    assert (model(0), service.publish(), service._connection) == ("fake", "real", None)
    draws = env.all_gather((torch.rand(1).item(), random.random(), np.random.rand()))
    assert all(first != second for first, second in zip(*draws, strict=True))
    assert len(set(env.all_gather(tmp_path))) == 1


def seed():
    torch.manual_seed(3), random.seed(3), np.random.seed(3)


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.fixture
def seeded():
    seed()


@pytest.mark.usefixtures("seeded")
@pytest.mark.parametrize(
    "_",
    [pytest.param(m, marks=pytest.mark.distributed(start_method=m)) for m in (None, "fork")] * 2,
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_passed_with_seeds(_):
    first = draw()
    seed()
    assert first == draw()


@pytest.fixture
def in_double():
    torch.set_default_dtype(torch.float64)
    with torch.no_grad(), torch.device("meta"):
        yield
    torch.set_default_dtype(torch.float32)


@distributed
def test_passed_with_torchs_modes(in_double):
    assert (torch.ones(1).dtype, torch.ones(1).is_meta) == (torch.float64, True)
    assert not torch.is_grad_enabled()


class TestWiderScopes:
    @classmethod
    def setup_class(cls):
        service.LIMITS["batch"] = 5

    @classmethod
    def teardown_class(cls):
        service.LIMITS["batch"] = 1

    def test_passed_first_without_ranks(self):
        assert service.LIMITS["batch"] == 5

    @distributed
    def test_passed_with_an_earlier_tests_fixture(self):
        assert service.LIMITS["batch"] == 5


@distributed
def test_passed_with_nothing_left_over():
    assert (service.publish(), service.LIMITS["batch"]) == ("real", 1)
    assert torch.ones(1).dtype == torch.float32


@pytest.fixture(params=["mock", "autospec", "assigned", "module", "lock"])
def no_uploads(request, monkeypatch):
    if request.param == "module":
        monkeypatch.setitem(sys.modules, "uploader", types.ModuleType("uploader"))
    elif request.param == "lock":
        monkeypatch.setattr(service, "upload", threading.Lock().locked)
    elif request.param == "assigned":
        request.addfinalizer(lambda real=service.upload: setattr(service, "upload", real))
        service.upload = mock.Mock()
    else:
        patcher = mock.patch("service.upload", autospec=request.param == "autospec" or None)
        patcher.start()
        request.addfinalizer(patcher.stop)


@distributed
def test_failed_for_an_effect_that_cannot_travel(no_uploads): ...


@pytest.mark.distributed(start_method="fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_passed_with_any_effect_in_a_fork(no_uploads):
    assert "uploader" in sys.modules or service.publish() != "real"


# Workers


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index**2


@pytest.mark.distributed(1)
@pytest.mark.filterwarnings("ignore")
def test_passed_with_workers_that_do_not_fork():
    loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="spawn")
    assert [batch.item() for batch in loader] == [0, 1]


# A hang


def stuck():
    time.sleep(600)


@pytest.mark.distributed(3, time_limit=5)
def test_failed_by_hanging():
    stuck() if env.get_rank() == 1 else env.barrier()
