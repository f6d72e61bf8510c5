"""A user's marked tests, whose ranks end in different ways."""

import logging
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mlenv import env

distributed = pytest.mark.distributed(time_limit=60)


@pytest.fixture(autouse=True)
def tidy():
    rank = env.get_rank()
    yield
    Path(f"torn-down-{rank}").touch()


def on_rank_1(action):
    """The others wait for it, with words that a user would want to see."""
    print(f"printed by {env.get_rank()}")
    logging.getLogger("mine").warning(f"logged by {env.get_rank()}")
    dist.barrier()
    return action() if env.get_rank() == 1 else dist.all_reduce(torch.ones(1))


@distributed
def test_fails():
    on_rank_1(lambda: {}["label"])


@pytest.mark.distributed(time_limit=60, log_from_all_ranks=True)
def test_fails_while_another_sleeps():
    logging.getLogger("mine").warning(f"logged by {env.get_rank()}")
    dist.barrier()
    time.sleep(600) if env.get_rank() else {}["label"]


@distributed
def test_crashes():
    on_rank_1(lambda: os.kill(os.getpid(), signal.SIGSEGV))


@distributed
def test_exits():
    on_rank_1(lambda: os._exit(0))


@distributed
def test_stops_pytest():
    on_rank_1(lambda: pytest.exit("enough", returncode=0))


@distributed
def test_leaves_early():
    on_rank_1(int)


def stuck():
    time.sleep(600)  # for ever


@pytest.mark.distributed(3, time_limit=4)
def test_hangs():
    print(f"printed by {env.get_rank()}")
    stuck() if env.get_rank() == 1 else env.barrier()


@pytest.fixture
def meeting():
    yield
    env.barrier()


@distributed
@pytest.mark.parametrize("end", ["skip", "fail"])
def test_meets_in_teardown(meeting, end):
    if env.get_rank() == 1:
        getattr(pytest, end)("not today")


def backward():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    return lambda: model(torch.ones(2)).sum().backward()


def ask_the_store():
    store = dist.TCPStore(env.get_master_addr(), env.get_master_port())
    store.get("never")


WAITS = {
    "collective": lambda: dist.all_reduce(torch.ones(1)),
    "barrier": env.barrier,
    "value": lambda: env.all_gather(1),
    "work": lambda: dist.irecv(torch.ones(1), 0).wait(),
    "group": lambda: dist.new_group([0, 1]),
    "store": ask_the_store,
}


@distributed
@pytest.mark.parametrize("kind", [*WAITS, "ddp"])
@pytest.mark.filterwarnings("ignore")
def test_skips_while_another_waits(kind):
    wait = backward() if kind == "ddp" else WAITS[kind]
    wait() if env.get_rank() else pytest.skip("not today")


@distributed
@pytest.mark.parametrize("end", ["skip", "xfail"])
def test_fails_after_a_skip(end):
    if env.get_rank() == 0:
        getattr(pytest, end)("not today")
    time.sleep(0.3)
    raise KeyError


@pytest.mark.distributed(3)
def test_fails_late_while_another_waits():
    if env.get_rank() == 0:
        pytest.skip("not today")
    if env.get_rank() == 1:
        dist.barrier()
    threading.Event().wait(2.5)
    raise KeyError


@pytest.mark.distributed(3)
def test_fails_after_collectives_of_the_others():
    pair = dist.new_group([1, 2])
    if env.get_rank() == 0:
        pytest.skip("not today")
    for _ in range(25):
        time.sleep(0.1 * (env.get_rank() - 1))
        dist.barrier(pair)
    assert env.get_rank() == 1, KeyError


@distributed
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfails_on_one_rank():
    if env.get_rank() == 1:
        raise KeyError


@distributed
@pytest.mark.xfail
@pytest.mark.parametrize("_", [os.getpid()])
def test_has_another_id_on_the_ranks(_): ...


@pytest.mark.distributed(time_limit=60, backend="no such")
@pytest.mark.skip
def test_is_skipped_before_any_rank_starts(): ...


@pytest.mark.distributed(time_limit=-1)
def test_has_a_bad_time_limit(): ...


@pytest.mark.distributed(0)
def test_has_a_bad_world_size(): ...


@pytest.fixture
def data(tmp_path):
    if env.is_master():
        (tmp_path / "data").write_text("made once")
    env.barrier()
    return tmp_path / "data"


@pytest.mark.parametrize(
    "_",
    [
        pytest.param(method, marks=pytest.mark.distributed(start_method=method, time_limit=60))
        for method in ("forkserver", "fork", "spawn")
    ],
)
def test_shares_tmp_path(data, _):
    assert data.read_text() == "made once" and env.get_world_size() == 2


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index**2


@pytest.mark.distributed(1)
@pytest.mark.filterwarnings("ignore")
def test_has_workers_that_do_not_fork():
    loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="spawn")
    assert [batch.item() for batch in loader] == [0, 1]
