"""`init()` and the helpers on a group that somebody else has made, a fake one included."""

import os

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlenv import ConfigError, env

pytestmark = pytest.mark.filterwarnings("error:mlenv")


@pytest.fixture
def rank_1_of_2():
    os.environ.update(RANK="1", WORLD_SIZE="2")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    env.shutdown()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("variables", "local", "in_doubt"),
    [
        ({"LOCAL_RANK": "3"}, (3, None), env.is_local_master),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "1"}, (1, None), env.get_local_world_size),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, (1, None), env.get_local_world_size),
        ({"LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "0"}, (1, 2), env.get_master_port),
    ],
)
def test_odd_variables_break_only_their_own_getters(rank_1_of_2, variables, local, in_doubt):
    os.environ.update(variables)
    with env.init() as context:
        assert env.init() is context
        assert (context.rank, context.local_rank, context.local_world_size) == (1, *local)
        assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (1, 2, local[0])
        with pytest.raises(ConfigError, match=r"\(from the environment\)"):
            in_doubt()


def test_a_real_group_with_the_gpus_numbers_is_adopted(processes, tmp_path):
    (tmp_path / "program.py").write_text(
        "import mlenv, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "with mlenv.init():\n"
        "    print(mlenv.all_reduce(mlenv.get_local_rank()))\n"
    )
    ranks = processes.ranks("program.py", 2, LOCAL_RANK=3, LOCAL_WORLD_SIZE=1)
    assert [rank.succeeds() for rank in ranks] == ["6\n"] * 2


@pytest.mark.parametrize("call", [env.all_reduce, env.all_gather, env.broadcast])
def test_values_name_the_fake_backend(rank_1_of_2, call):
    with env.init():
        env.barrier()
        with pytest.raises(ConfigError, match="backend is torch's fake one"):
            call(1)


def test_init_does_not_wait_for_the_ranks_of_a_dry_run():
    os.environ.update(RANK="0", WORLD_SIZE="32")
    with pytest.raises(ConfigError, match=r"backend='fake' .*init_process_group\(\) first"):
        env.init("fake")
