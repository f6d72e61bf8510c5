import itertools
import os
import random
import socket
import threading

import numpy
import pytest
from support import captured

from mlenv import AlreadySetError, ConfigError, NotSetError, env
from mlenv.core.fields import RANK
from mlenv.registry.current import Current

SAMPLES = {
    "rank": (3, 4),
    "local_rank": (1, 2),
    "world_size": (8, 9),
    "local_world_size": (4, 5),
    "master_addr": ("alpha", "::1"),
    "master_port": (1234, 65535),
    "init_method": ("file:///store", "tcp://[::1]:99"),
}
each_field = pytest.mark.parametrize("field", SAMPLES)


def get(field, suffix=""):
    return getattr(env, f"get_{field}{suffix}")()


def assign(field, value, **options):
    getattr(env, f"set_{field}")(value, **options)


@each_field
def test_defaults_write_nothing(field):
    before = dict(os.environ)
    assert get(field, "_optional") is None
    if field.endswith(("rank", "size")):
        assert get(field) == field.endswith("size")
    else:
        with pytest.raises(NotSetError, match=field.upper()):
            get(field)
    assert dict(os.environ) == before


@each_field
def test_in_sync_both_ways(field):
    first, second = SAMPLES[field]
    assign(field, first)
    assert (os.environ[field.upper()], get(field)) == (str(first), first)
    os.environ[field.upper()] = str(second)
    assert get(field) == second
    assign(field, first)  # the write ended the assignment
    del os.environ[field.upper()]
    assert get(field, "_optional") is None


@each_field
def test_a_second_assignment_names_the_first(field):
    first, second = SAMPLES[field]
    os.environ[field.upper()] = str(second)  # inherited, so no assignment
    assign(field, first)
    for value in (first, second):
        with pytest.raises(AlreadySetError, match=r"already set .* at .*test_fields\.py:\d+"):
            assign(field, value)
    assign(field, second, override=True)
    assert get(field) == second


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("rank", value) for value in (True, -1, 1.0, "1", None, 2**40, numpy.bool_(True))),
        ("local_rank", -1),
        ("world_size", 0),
        *(("master_port", value) for value in (0, 70000, "29500")),
        *(("master_addr", v) for v in ("", "a b", "a:1", "tcp://a", "n[1-2]", "[::1]:1", 5, "a\0")),
        *(("master_addr", f"fe80::1%eth0{rest}") for rest in (" 10.0.0.1", ",node02", "\nx")),
        *(("init_method", value) for value in ("env", "tcp://host", "tcp://:1", "file://")),
    ],
)
def test_a_bad_assignment_names_value_and_source_and_changes_nothing(field, value):
    before = dict(os.environ)
    with pytest.raises(ConfigError, match=rf"{field.upper()}=.*test_fields\.py:\d+"):
        assign(field, value)
    assert dict(os.environ) == before


def test_integer_types_of_other_libraries_are_taken():
    env.set_rank(numpy.int64(2))
    assert type(env.get_rank()) is int


@pytest.mark.parametrize("text", ["two", "1.0", "-1", "1_0", "+1", "0x1", "²", "9" * 5000])
def test_a_bad_variable_breaks_only_its_getter(text):
    os.environ.update(RANK=text, WORLD_SIZE="4", LOCAL_RANK="1", MASTER_PORT="1234")
    with pytest.raises(ConfigError, match=r"RANK=.* \(from the environment\)"):
        env.get_rank()
    assert (env.get_world_size(), env.get_local_rank(), env.get_master_port()) == (4, 1, 1234)


def test_a_port_injected_by_kubernetes():
    os.environ["MASTER_PORT"] = "tcp://host:23456"
    with pytest.raises(ConfigError, match="Kubernetes Service"):
        env.get_master_port()
    assert env.get_rank() == 0


@pytest.mark.parametrize("text", ["::1", "[::1]", "fe80::1%eth0.1"])
def test_ipv6_with_or_without_brackets(text):
    os.environ["MASTER_ADDR"] = text
    assert env.get_master_addr() == text.strip("[]")


def test_empty_and_minus_one_mean_unset():
    os.environ.update(captured("srun-block", 3, RANK="", WORLD_SIZE=" ", LOCAL_RANK="-1"))
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank()) == (3, 6, 1)


def test_single_setters_leave_combinations_to_topology():
    env.set_world_size(4)
    env.set_rank(4)
    with pytest.raises(ConfigError, match=r"RANK=4 \(from .*\) must be below WORLD_SIZE=4"):
        env.topology()


@pytest.mark.parametrize(
    "arguments",
    [(4, 0, 4, 1, "a", 1), (0, 2, 4, 2, "a", 1), (0, 0, 2, 4, "a", 1), (0, 0, 2, 2, "a", 70000)],
)
def test_set_dist_applies_none_of_a_bad_combination(arguments):
    before = dict(os.environ)
    with pytest.raises(ConfigError):
        env.set_dist(*arguments)
    assert dict(os.environ) == before


def test_set_dist_applies_none_if_one_is_taken_and_leaves_none_alone():
    env.set_master_port(1234)
    with pytest.raises(AlreadySetError):
        env.set_dist(1, 1, 2, 2, "alpha", 99)
    assert "RANK" not in os.environ
    env.set_dist(1, None, 2, None, None, None)
    assert (env.get_rank(), env.get_master_port(), env.get_init_method()) == (1, 1234, "env://")


def test_set_dist_needs_only_rank_and_world_size():
    with pytest.raises(ConfigError, match=r"WORLD_SIZE=None .* is missing"):
        env.set_dist(rank=3)
    env.set_dist(rank=3, world_size=8)
    assert (env.get_rank(), env.get_world_size(), env.get_local_rank_optional()) == (3, 8, None)


def test_is_distributed():
    assert not env.is_distributed()
    with env.scoped(init_method="env://"):
        assert env.is_distributed()
    with env.scoped(rank=1, world_size=2, local_rank=0):
        assert (env.is_distributed(), env.is_master(), env.is_local_master()) == (True, False, True)
        assert (env.get_init_method(), env.get_init_method_optional()) == ("env://", None)


def test_reset_restores_only_what_still_holds_its_writes():
    os.environ["RANK"] = "1"
    before = dict(os.environ)
    env.set_dist(2, 0, 4, 2, "alpha", 99)
    env.set_rank(3, override=True)
    os.environ["MASTER_PORT"] = "100"
    env.reset()
    assert dict(os.environ) == before | {"MASTER_PORT": "100"}
    env.set_rank(2)


def test_scoped_nests_and_puts_everything_back_after_an_exception():
    env.set_rank(1)
    before = dict(os.environ)
    with pytest.raises(KeyError), env.scoped(rank=3, world_size=8):
        with env.scoped(rank=4):
            assert (env.get_rank(), env.get_world_size()) == (4, 8)
        assert env.get_rank() == 3
        env.set_master_port(99)
        os.environ["LOCAL_RANK"] = "2"
        raise KeyError
    assert dict(os.environ) == before
    env.set_master_port(98)
    with pytest.raises(AlreadySetError):
        env.set_rank(1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_that_do_not_nest_leave_the_open_ones_values(order):
    os.environ["MASTER_PORT"] = "1"
    before = dict(os.environ)
    given = [{"rank": 1, "world_size": 8}, {"rank": 2, "master_port": 2}, {"world_size": 4}]
    blocks = {index: env.scoped(**fields) for index, fields in enumerate(given)}
    for block in blocks.values():
        block.__enter__()
    for index in order:
        blocks.pop(index).__exit__(None, None, None)
        expected = {"rank": None, "world_size": None, "master_port": 1}
        for still_open in blocks:
            expected |= given[still_open]
        assert {field: get(field, "_optional") for field in expected} == expected
    assert dict(os.environ) == before
    env.set_dist(0, 0, 1, 1, "alpha", 3)


def test_a_fork_sees_all_of_another_threads_set_dist_or_none(monkeypatch):
    halfway, forked, putenv = threading.Event(), threading.Event(), os.putenv

    def pause_halfway(name, text):
        if name == b"WORLD_SIZE":
            halfway.set()
            forked.wait(0.5)
        putenv(name, text)

    monkeypatch.setattr(os, "putenv", pause_halfway)
    thread = threading.Thread(target=env.set_dist, args=(3, None, 8, None, None, None))
    thread.start()
    assert halfway.wait(30)
    if (pid := os.fork()) == 0:
        try:
            os._exit(10 * env.get_rank() + env.get_world_size())
        finally:
            os._exit(99)
    forked.set()
    thread.join(30)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 38


def test_a_forked_child_may_assign_again():
    env.set_rank(1)
    if (pid := os.fork()) == 0:
        try:
            inherited = env.get_rank()
            env.set_rank(2)
            os._exit(10 * inherited + env.get_rank())
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 12


def test_the_cache_never_outlives_a_change():
    rng = random.Random(5)
    names = ["RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "PMI_RANK", "_", "OTHER"]
    for _ in range(1000):
        for name in rng.sample(names, rng.randint(1, 3)):
            if rng.random() < 0.4:
                os.environ.pop(name, None)
            else:
                os.environ[name] = "9" if name.endswith(("SIZE", "TASKS")) else rng.choice("012")
        assert env.get_rank_optional() == Current().get_optional(RANK)


def test_getters_follow_a_replaced_os_environ(monkeypatch):
    assert env.get_rank() == 0
    monkeypatch.setattr(os, "environ", {"RANK": "2", "WORLD_SIZE": "4"})
    assert env.get_rank() == 2
    os.environ["RANK"] = "3"
    assert env.get_rank() == 3


def test_random_port(monkeypatch):
    socket.create_server(("127.0.0.1", env.get_random_port())).close()

    def no_socket(*arguments):
        raise OSError

    monkeypatch.setattr(socket, "socket", no_socket)
    assert (env.get_random_port(), env.get_random_port(default=7)) == (1337, 7)
