"""Who a process is, beside variables that are left over or missing: the truth, or an error."""

import logging
import os
import random
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from support import captured

from mlenv import ConfigError, NotSetError, env
from mlenv.registry.state import state
from mlenv.testing.fakes import FakeRank, launcher_named, variables_of

pytestmark = pytest.mark.filterwarnings("error")

IMAGE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
POD = {"PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_NPROC_PER_NODE": "2"}
ABOUT_THE_RANK = (env.get_rank, env.get_rank_optional, env.is_master, env.topology, env.init)


def inherit(variables):
    """Play a process that has started with these, where a write to `os.environ` is its own."""
    state.start_afresh(variables, import_directory=None)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("name", "launcher"), [("srun-block", "slurm"), ("hydra-multi-host", "hydra")]
)
def test_an_images_world_of_one_is_refused_with_both_choices(name, launcher, rank):
    inherit(captured(name, rank, **IMAGE))
    choices = f"RANK=0 .*WORLD_SIZE=1 .*MLENV_LAUNCHER={launcher} .*MLENV_LAUNCHER=none"
    for read in (*ABOUT_THE_RANK, env.get_world_size, env.get_local_rank):
        with pytest.raises(ConfigError, match=choices):
            read()


@pytest.mark.parametrize(
    ("exported", "words"),
    [
        ({"RANK": "0"}, "RANK=0 .*SLURM_PROCID=3"),
        ({"RANK": "0", "WORLD_SIZE": "6"}, "RANK=0 .*SLURM_PROCID=3"),
        ({"RANK": "0", "WORLD_SIZE": "24"}, "RANK=0 .*SLURM_PROCID=3"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 .*SLURM_STEP_NUM_TASKS=6"),
        ({"NODE_RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "6"}, "LOCAL_RANK=0 .*SLURM_LOCALID"),
    ],
)
def test_what_a_batch_script_has_exported_for_all_tasks_is_refused(exported, words):
    inherit(captured("srun-block", 3, **exported))
    for read in ABOUT_THE_RANK:
        with pytest.raises(ConfigError, match=f"{words}.*MLENV_LAUNCHER=slurm"):
            read()
    os.environ["MLENV_LAUNCHER"] = "slurm"
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (3, 6, 1)


@pytest.mark.parametrize("others", [{}, {"RANK": "3", "WORLD_SIZE": "6"}])
def test_a_stray_local_rank_is_refused_unless_a_wrapper_shows_one_gpu(others):
    inherit(captured("srun-block", 3, LOCAL_RANK="0", CUDA_VISIBLE_DEVICES="0,1", **others))
    with pytest.raises(ConfigError, match=r"LOCAL_RANK=0 .*SLURM_LOCALID=1"):
        env.get_local_rank()
    assert env.get_rank() == 3
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    assert env.topology().local_rank == 0


def test_a_launcher_inside_each_task_needs_no_setting():
    inherit(captured("srun-block", 3, RANK="13", WORLD_SIZE="24", LOCAL_RANK="1"))
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (13, 24, 1)


def test_what_the_program_sets_is_meant():
    inherit(captured("srun-block", 3))
    os.environ.update(IMAGE)
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (0, 1, 0)
    inherit(captured("srun-block", 3, **IMAGE))
    env.set_dist(2, 0, 4)
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (2, 4, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_real_process_tells_what_it_has_set_before_importing_mlenv(processes):
    ask = "import mlenv; print(mlenv.get_rank())"
    inherited = processes.python(ask, **captured("srun-block", 3, RANK="0"))
    own = processes.python(
        f"import os; os.environ['RANK'] = '0'; {ask}", **captured("srun-block", 3)
    )
    assert "ConfigError: RANK=0" in inherited.fails()
    assert own.succeeds() == "0\n"


@pytest.mark.parametrize(
    ("variables", "unknown"),
    [
        (
            {"RANK": "5", "WORLD_SIZE": "8"},
            "get_local_rank is_local_master get_local_world_size get_node_rank get_num_nodes",
        ),
        ({"WORLD_SIZE": "8"}, "get_rank is_master get_local_rank"),
        ({"SLURM_PROCID": "3"}, "get_world_size get_local_rank"),
        ({"RANK": "3"}, "get_world_size"),
    ],
)
@pytest.mark.parametrize("dotenv", ["", "RANK=0\nLOCAL_RANK=0\nWORLD_SIZE=1"])
def test_one_of_several_gets_no_default(variables, unknown, dotenv):
    Path(".env").write_text(dotenv)
    inherit(variables)
    for name in unknown.split():
        with pytest.raises(NotSetError, match="nothing supplies"):
            getattr(env, name)()
        assert getattr(env, f"{name}_optional", lambda: None)() is None


def test_a_program_that_has_set_one_field_gets_the_defaults_that_fit():
    with env.scoped(world_size=4):
        assert (env.get_rank(), env.get_local_rank(), env.is_master()) == (0, 0, True)
    env.set_rank(2)
    assert (env.get_local_rank(), env.get_local_world_size(), env.is_distributed()) == (0, 1, True)
    with pytest.raises(NotSetError, match="world_size"):
        env.get_world_size()
    env.set_world_size(4)
    with pytest.raises(NotSetError, match="local_rank"):
        env.get_local_rank()


@pytest.mark.parametrize(
    "variables",
    [
        captured("srun-block", 3, **IMAGE),
        {"WORLD_SIZE": "8"},
        {"RANK": "x"},
        {"MLENV_DOTENV": "absent"},
    ],
)
def test_printing_and_logging_go_on_without_a_rank(variables, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    inherit(variables)
    env.configure_logging()
    logging.info("logged")
    env.print_master("printed")
    out, err = capsys.readouterr()
    assert out == "printed\n" and err.startswith("[rank ?]") and err.endswith("logged\n")


def test_a_librarys_group_of_one_does_not_replace_the_launchers_world():
    inherit(captured("srun-block", 3))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (3, 6, 1)
        assert not env.is_master()
        for use in (env.init, env.barrier, lambda: env.all_reduce(1)):
            with pytest.raises(ConfigError, match=r"group of one.*SLURM_STEP_NUM_TASKS=6"):
                use()
        os.environ["MLENV_LAUNCHER"] = "none"
        with env.init() as context:
            assert (context.world_size, env.get_rank()) == (1, 0)
    finally:
        dist.destroy_process_group()


def test_a_pods_first_worker_keeps_the_world_that_it_sets():
    inherit(POD)
    os.environ.update(RANK="0", WORLD_SIZE="4")
    assert (env.get_rank(), env.get_world_size(), env.topology().launcher) == (0, 4, "env")


def test_a_first_pod_that_cannot_be_told_from_its_worker_is_refused():
    inherit(POD | {"RANK": "0", "WORLD_SIZE": "4"})
    with pytest.raises(ConfigError, match=r"`mlenv run`.*LOCAL_RANK.*MLENV_LAUNCHER=kubeflow"):
        env.get_world_size()
    os.environ["LOCAL_RANK"] = "0"
    assert (env.get_rank(), env.get_world_size()) == (0, 4)


@pytest.mark.parametrize("variables", [{"NNODES": "2", "NODE_RANK": "1"}, {"PET_NNODES": "1:4"}])
@pytest.mark.parametrize(
    ("image", "dotenv"), [({}, ""), (IMAGE, ""), ({}, "WORLD_SIZE=1"), ({}, "MLENV_LAUNCHER=none")]
)
def test_plain_python_on_one_of_several_nodes_is_no_master(variables, image, dotenv):
    Path(".env").write_text(dotenv)
    inherit(variables | image)
    for read in ABOUT_THE_RANK:
        with pytest.raises(ConfigError, match=r"NNODES=.*`mlenv run`.*MLENV_LAUNCHER=none"):
            read()
    inherit({"MLENV_LAUNCHER": "none"})
    assert env.topology().world_size == 1


# The property: every getter gives the true value, or raises.

OF_RANKS = "mlenv torchrun deepspeed lightning env submitit jsrun openmpi mvapich hydra flux pals"
OF_NODES = "kubeflow skypilot kubernetes sagemaker vertex awsbatch"
FIELDS = ("rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes")
LEFT_IN_DOTENV = (
    *("RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "LOCAL_WORLD_SIZE=1", "NODE_RANK=0", "NNODES=1"),
    *("MLENV_LAUNCHER=none", "MLENV_LAUNCHER=env", "MASTER_ADDR=localhost", "SLURM_PROCID=0"),
    *("set RANK=0", "export A=1 LOCAL_RANK=0", "RANK=${ABSENT}", "OTHER=$(date)"),
)
# With the value that a shell would give, or None where it would not set one that is meant.
SCRATCH_LINES = {
    "SCRATCH=/r${RANK}": "/r{rank}",
    "SCRATCH=/l${LOCAL_RANK}/${WORLD_SIZE}": "/l{local_rank}/{world_size}",
    "BASE=/n${NODE_RANK}\nSCRATCH=${BASE}/x": "/n{node_rank}/x",
    "SCRATCH=/r$RANK": "/r{rank}",
    "SCRATCH=${ABSENT:-/r${RANK}}": "/r{rank}",
    "SCRATCH=${ABSENT-/d}": "/d",
    "set SCRATCH=/d": "/d",
    "export A=1 SCRATCH=/d": "/d",
    "SCRATCH=${ABSENT}/runs": None,
    "SCRATCH=${ABSENT:?needed}": None,
}


def draw_rank(rng, name):
    if name in OF_NODES.split():
        counts = [1] * rng.randint(2, 4)
    elif name == "lightning" or launcher_named(name).is_single_node:
        counts = [rng.randint(2, 4)] * (rng.randint(1, 3) if name == "lightning" else 1)
    else:
        counts = [rng.randint(2, 4), *rng.choices(range(1, 5), k=rng.randint(0, 2))]
    hosts = [f"node0{number + 1}" for number in range(len(counts))]
    return FakeRank(rng.randrange(sum(counts)), counts, hosts, os.getcwd())


def draw_stale_variables(rng, true):
    """An image's world of one, or what a batch script exports, where it is its own first task."""
    image = IMAGE | {"LOCAL_WORLD_SIZE": "1", "NODE_RANK": "0"}
    batch = {"RANK": "0", "LOCAL_RANK": "0", "NODE_RANK": "0", "WORLD_SIZE": str(true.world_size)}
    offered = rng.choice([{}, image, batch])
    return {name: text for name, text in offered.items() if rng.random() < 0.6}


def can_be_checked(variable, launched, name):
    """Tell whether the launcher sets that field. If not, a leftover is all that there is."""
    table = launcher_named(name).table
    is_in_table = any(field.variable == variable for field in table)
    return is_in_table or variable in launched or name in OF_NODES.split() or variable == "RANK"


def answer(read):
    try:
        return read()
    except (ConfigError, NotSetError):
        return None


@pytest.mark.parametrize("name", [*OF_RANKS.split(), "slurm", "azureml", *OF_NODES.split()])
def test_every_getter_gives_the_true_value_or_raises(name):
    rng, clean, answered = random.Random(name), dict(os.environ), 0
    scratch = env.declare("SCRATCH", str, default="the default")
    for _ in range(150):
        true = draw_rank(rng, name)
        truth = {field: getattr(true, field) for field in FIELDS}
        launched = variables_of(name, true)
        stale = draw_stale_variables(rng, true)
        stale = {key: text for key, text in stale.items() if can_be_checked(key, launched, name)}
        line, meant = rng.choice(list(SCRATCH_LINES.items()))
        lines = [*rng.sample(LEFT_IN_DOTENV, rng.randint(0, 3)), line]
        Path(".env").write_text("\n".join(lines))
        inherit(dict.fromkeys(os.environ) | clean | stale | launched)
        case = (true, stale, lines)

        expected = {f"get_{field}": value for field, value in truth.items()}
        expected |= {f"get_{field}_optional": truth[field] for field in FIELDS[:4]}
        expected |= {"is_master": true.rank == 0, "is_local_master": true.local_rank == 0}
        expected["is_distributed"] = True
        for getter, value in expected.items():
            assert answer(getattr(env, getter)) in (value, None), (getter, case)
        assert answer(scratch.get) in (meant and meant.format(**truth), None), case
        if topology := answer(env.topology):
            assert all(getattr(topology, f) in (truth[f], None) for f in FIELDS), case

        is_healthy = not stale and not any("MLENV_LAUNCHER" in each for each in lines)
        if is_healthy:
            assert env.get_world_size() == true.world_size, case
        answered += answer(env.get_rank) is not None
    assert answered > 50  # raising always would pass the rest
