import dataclasses
import os
import pickle

import pytest
from support import captured

from mlenv import ConfigError, NotSetError, env


def identity(topology):
    return (topology.rank, topology.world_size, topology.local_rank, topology.local_world_size)


def test_nothing_set_is_a_world_of_one():
    topology = env.resolve({})
    assert (identity(topology), topology.launcher) == ((0, 1, 0, 1), "none")
    assert (topology.master_addr, topology.master_port, topology.init_method) == (None, None, None)


def test_a_topology_is_frozen_hashable_and_equal_whatever_its_sources():
    topology = env.resolve({})
    other = env.resolve({"LOCAL_RANK": "0"})
    assert topology.sources != other.sources
    assert len({topology, other, pickle.loads(pickle.dumps(topology))}) == 1
    assert dataclasses.asdict(other)["sources"]["local_rank"] == "LOCAL_RANK"
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.rank = 1
    with pytest.raises(TypeError):
        topology.sources["rank"] = "me"


def test_resolve_ignores_the_process(tmp_path):
    (tmp_path / ".env").write_text("MASTER_PORT=1234")
    env.set_dist(1, 1, 2, 2, None, None)
    assert env.resolve({}) == env.resolve({"RANK": ""})
    assert (env.resolve({}).world_size, env.resolve({}).master_port) == (1, None)


def test_an_outer_launcher_fills_in_only_where_it_agrees():
    agreeing = env.resolve(captured("srun-block", 3, RANK="3", WORLD_SIZE="6"))
    assert (identity(agreeing), agreeing.node_rank) == ((3, 6, 1, 2), 1)
    other = env.resolve(captured("srun-block", 3, RANK="13", WORLD_SIZE="24"))
    assert (identity(other), other.node_rank, other.launcher) == ((13, 24, None, None), None, "env")
    assert (other.master_addr, other.master_port) == ("node01", agreeing.master_port)


@pytest.mark.parametrize("name", ["srun-block", "torchrun-static", "openmpi4-multi-host"])
def test_setters_displace_a_launchers_local_fields(name):
    os.environ.update(captured(name, 3))
    before = env.topology()
    env.set_rank(5)
    env.set_world_size(16)
    assert identity(env.topology()) == (5, 16, None, None)
    assert (env.topology().launcher, env.topology().num_nodes) == ("env", None)
    os.environ["LOCAL_RANK"] = "2"
    assert env.get_local_rank() == 2
    os.environ["LOCAL_RANK"] = "1"
    env.set_dist(3, None, before.world_size, None, None, None, override=True)
    assert env.topology() == before


def test_a_launcher_without_a_size_does_not_borrow_one():
    topology = env.resolve(captured("srun-block", 1) | captured("hydra-pmi-port", 1))
    assert (topology.rank, topology.world_size) == (1, None)


def test_a_world_size_at_odds_with_the_launcher_is_refused():
    os.environ.update(captured("srun-block", 1, WORLD_SIZE="8"))
    assert env.get_rank() == 1
    with pytest.raises(ConfigError, match=r"WORLD_SIZE=8 .*SLURM_STEP_NUM_TASKS=6"):
        env.init()


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "RANK", "LOCAL_RANK"])
def test_init_never_runs_on_a_guess(variable):
    os.environ[variable] = "2"
    with pytest.raises(ConfigError, match=f"{variable}=2"):
        env.init()


IMAGE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("launcher", "rank"), [("slurm", 3), ("env", 0), ("none", 0)])
def test_naming_the_launcher_settles_an_images_variables(launcher, rank):
    os.environ.update(captured("srun-block", 3, **IMAGE, MLENV_LAUNCHER=launcher))
    assert env.topology().rank == rank


@pytest.mark.filterwarnings("error")
def test_a_task_whose_step_variables_were_dropped():
    os.environ.update(SLURM_JOB_ID="4", SLURM_PROCID="0")
    assert identity(env.topology()) == (0, 1, 0, 1)
    os.environ["SLURM_PROCID"] = "3"
    assert (env.get_rank(), env.is_master(), env.get_world_size_optional()) == (3, False, None)
    for size in ("", "1", "4"):
        os.environ["WORLD_SIZE"] = size
        with pytest.raises(ConfigError, match=r"SLURM_PROCID=3 .*Pass in .*SLURM_STEP_NUM_TASKS"):
            env.init()
    os.environ["RANK"] = "2"
    assert (env.topology().rank, env.topology().launcher) == (2, "env")


def test_forcing_a_launcher():
    variables = captured("srun-torchrun", 3)
    assert identity(env.resolve(variables | {"MLENV_LAUNCHER": "slurm"})) == (1, 2, 0, 1)
    assert env.resolve(variables | {"MLENV_LAUNCHER": "env"}).launcher == "env"
    alone = env.resolve(variables | {"MLENV_LAUNCHER": "none"})
    assert (identity(alone), alone.launcher) == ((0, 1, 0, 1), "none")
    for name in ("hydra", "nonsense"):
        with pytest.raises(ConfigError, match=f"MLENV_LAUNCHER={name}"):
            env.resolve(variables | {"MLENV_LAUNCHER": name})


def test_launcher_none_keeps_setters_and_job_facts():
    os.environ.update(captured("srun-block", 3, MLENV_LAUNCHER="none"))
    env.set_dist(1, 1, 2, 2, None, None)
    assert (env.get_rank(), env.get_job_id(), env.get_master_port_optional()) == (1, "1", None)


def test_loopback_is_the_default_only_on_one_node():
    os.environ.update(RANK="1", WORLD_SIZE="4")
    for local_size in ("", "2"):
        os.environ["LOCAL_WORLD_SIZE"] = local_size
        with pytest.raises(NotSetError, match="MASTER_ADDR"):
            env.get_master_addr()
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    assert (env.get_master_addr(), env.get_local_rank()) == ("127.0.0.1", 1)


def test_a_one_node_world_in_an_allocation_meets_on_its_own_host():
    variables = captured("salloc-shell", RANK="1", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    assert env.resolve(variables).master_addr == "127.0.0.1"


class TestWhatAChildInherits:
    @pytest.fixture
    def exported(self):
        env.set_dist(1, 1, 2, 2, "127.0.0.1", 1234, "file:///store")
        return dict(os.environ)

    def test_applies_to_a_plain_child(self, exported):
        assert env.resolve(exported) == env.topology()

    @pytest.mark.parametrize(
        "name", ["srun-block", "openmpi4-multi-host", "hydra-one-host", "torchrun-default"]
    )
    def test_yields_to_another_launcher(self, exported, name):
        for rank in (0, 1):
            assert env.resolve(exported | captured(name, rank)) == env.resolve(captured(name, rank))

    def test_yields_to_the_next_step_and_the_next_job(self):
        os.environ.update(captured("srun-block", 1))
        env.set_dist(0, 0, 2, 2, None, None)
        assert env.resolve(os.environ).world_size == 2
        assert env.resolve(os.environ | {"SLURM_STEP_ID": "1"}).world_size == 6
        assert env.resolve(os.environ | captured("sbatch-no-srun")).world_size == 1

    @pytest.mark.parametrize("note", ["{", "[1]", '[{"by":1}]', "null", "[" * 5000])
    def test_survives_a_mangled_note(self, exported, note):
        assert env.resolve(exported | {"MLENV_EXPORTED": note}).rank == 1
