"""Getters inside `torch.compile`."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from support import captured
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlenv import env


@pytest.mark.filterwarnings("ignore")
def test_getters_compile_without_a_graph_break_and_never_go_stale():
    names = [name for name in env.__all__ if re.match("is_|get_(?!time|job_end|random|dev)", name)]
    getters = [getattr(env, name) for name in names]

    @torch.compile(fullgraph=True, backend="eager")
    def compiled(x):
        return x + env.get_rank(), [getter() for getter in getters]

    def check(rank):
        assert compiled(torch.zeros(1)) == (rank, [getter() for getter in getters])

    os.environ.update(captured("srun-block", 3, INIT_METHOD="env://"))
    check(3)
    os.environ.update(captured("srun-block", 4))
    check(4)
    env.set_dist(0, 0, 1, 1, "alpha", 99)
    check(0)
    with env.init():
        check(0)
        check(0)
        os.environ["UNRELATED"] = "makes the next getter look again"
        torch.compiler.reset()
        check(0)


def counting_graphs(function):
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    return torch.compile(function, fullgraph=True, backend=backend), graphs


def test_compiled_code_follows_launchers_and_other_peoples_groups():
    compiled, _ = counting_graphs(lambda x: x + env.get_rank() + 10 * env.topology().rank)
    for rank in (3, 4):
        os.environ.update(captured("srun-block", rank))
        assert compiled(torch.zeros(1)) == 11 * rank
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        assert compiled(torch.zeros(1)) == 55
    finally:
        dist.destroy_process_group()
    assert compiled(torch.zeros(1)) == 44


@pytest.mark.life
def test_rounds_of_init_compile_once():
    def step(x):
        ranks = env.get_rank() + env.get_world_size() + env.is_master() + env.is_initialized()
        return (x + ranks).to(env.get_device())

    # The port is a part of the topology, and torch 2.7 guards on all of that.
    with_topology = lambda x: step(x) * env.topology().world_size  # noqa: E731
    for function, ports in ((step, range(20000, 20004)), (with_topology, [20000] * 4)):
        compiled, graphs = counting_graphs(function)
        for port in ports:
            with env.scoped(master_port=port), env.init():
                assert compiled(torch.zeros(1)) == 3
        assert len(graphs) == 1


def test_compiled_code_follows_declared_variables():
    rate, sizes = env.declare("RATE", float, default=0.5), env.declare("SIZES", list[int])
    compiled, _ = counting_graphs(lambda x: x + rate.get() * sum(sizes.get_optional() or [1]))
    for changes, result in (
        ({}, 0.5),
        ({"RATE": "2"}, 2),
        ({"SIZES": "1,2"}, 6),
        ({"RATE": "3"}, 9),
    ):
        os.environ.update(changes)
        assert compiled(torch.zeros(1)) == result


def test_compiled_code_tells_variables_apart():
    compiled, _ = counting_graphs(lambda x, variable: x + variable.get())
    for default in (1, 2, 3):
        assert compiled(torch.zeros(1), env.declare("STEPS", int, default=default)) == default
