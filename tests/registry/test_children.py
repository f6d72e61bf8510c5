"""A child that is not forked has only `os.environ`, and must give its parent's answers."""

import os
import random
import sys

import pytest
from support import captured

from mlenv import ConfigError, NotSetError, detection, env
from mlenv.registry.state import state

NUMBERS = ("rank", "world_size", "local_rank", "local_world_size")
GETTERS = [f"get_{name}_optional" for name in (*NUMBERS, "master_addr", "master_port")]
JOBS = ["srun-block", "torchrun-static", "srun-torchrun", "openmpi4-multi-host", "hydra-one-host"]


def answers():
    found = {}
    for name in (*GETTERS, "get_init_method_optional", "get_node_rank", "get_num_nodes"):
        try:
            found[name] = getattr(env, name)()
        except (ConfigError, NotSetError) as error:
            found[name] = type(error)
    return found


def become_child(variables=None):
    state.start_afresh(variables or {}, import_directory=None)


def assign_something(rng):
    size = rng.choice([1, 4, 6, 16])
    rng.choice(
        [
            lambda: env.set_dist(rng.randrange(size), world_size=size, override=True),
            lambda: env.set_dist(rng.randrange(size), 0, size, 1, "alpha", 99, override=True),
            lambda: env.set_master_port(rng.randrange(1, 99), override=True),
            lambda: None,
        ]
    )()


@pytest.mark.parametrize("first", JOBS)
def test_each_generation_gives_its_parents_answers(first):
    rng, clean = random.Random(first), dict(os.environ)
    for case in range(60):
        become_child(dict.fromkeys(os.environ) | clean | captured(first, 1))
        for generation in range(3):
            assign_something(rng)
            parents = answers()
            become_child()
            assert answers() == parents, (case, generation)
            if rng.random() < 0.3:
                become_child(captured(rng.choice(JOBS), rng.randint(0, 1)))


def test_a_slurm_task_hands_on_the_world_that_it_wrote_before_init(processes):
    state.start_afresh(captured("srun-block", 3), import_directory=None)
    os.environ.update(RANK="0", WORLD_SIZE="1")
    before = dict(os.environ)
    ask = "import mlenv; print(mlenv.get_rank(), mlenv.get_world_size(), mlenv.get_local_rank())"
    with env.init():
        assert processes.python(ask).succeeds() == "0 1 0\n"
    assert dict(os.environ) == before


def test_the_launchers_are_asked_once_in_a_lone_init():
    calls = []

    def count(frame, event, argument):
        if event == "call" and frame.f_code is detection.detect.__code__:
            calls.append(frame)

    sys.setprofile(count)
    try:
        env.init()
    finally:
        sys.setprofile(None)
    assert len(calls) == 1
