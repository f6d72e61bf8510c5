"""A user's tests. Some are meant to fail."""

import logging
import os
import sys
import unittest

import library
import pytest

from mlenv import env

distributed = pytest.mark.distributed


class Model:
    size = 3


@pytest.fixture
def model():
    return Model()


@distributed(world_size=[1, 3])
@pytest.mark.parametrize("word", ["a", "b"])
def test_arguments(word, model, tmp_path):
    assert isinstance(model, Model) and tmp_path.is_dir()
    open(f"ran-{word}-{env.get_rank()}-of-{env.get_world_size()}", "w").close()


class TestInClass:
    @distributed
    def test_method(self):
        assert library.describe(env.get_rank()) and env.get_world_size() == 2


@distributed(2)
def test_assertion():
    logging.getLogger("mine").warning("logged")
    env.barrier()
    assert [env.get_rank() * 41] == [0]


@distributed(log_from_all_ranks=True)
def test_all_log():
    logging.getLogger("mine").warning("everyone")


@distributed
def test_skip():
    pytest.skip("not today")


@distributed(backend="nccl")
def test_nccl(): ...


@distributed
def test_worker(worker_id):
    assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")


@distributed
def test_clean_on_ranks(clean_registry):
    assert env.get_world_size() == 2 and os.environ["MLENV_DOTENV"] == ""


@distributed(world_sizes=2)
class TestUnittest(unittest.TestCase):
    def test_case(self): ...


@pytest.mark.parametrize("_", range(2))
def test_clean(_, clean_registry):
    assert env.topology() == env.resolve({})
    env.set_rank(0)


def test_our_own_process_is_as_it_was():
    assert "torch" not in sys.modules and (env.get_rank(), env.get_master_port()) == (1, 1234)
