"""A job's whole life, with the same bodies on gloo and, for `./dev gpu`, on NCCL.

Several NCCL ranks share one GPU by taking each for a host of its own.
"""

import re

import pytest
from support import PYTHON, TESTS, TRAIN, WARM_PYTHON, eventually, output_of

from mlenv import env

LIFE, RUNTIME = TESTS / "programs" / "life.py", TESTS / "runtime" / "programs"
ON_ONE_GPU = {"CUDA_VISIBLE_DEVICES": 0, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


@pytest.fixture(
    params=[
        pytest.param("gloo", marks=pytest.mark.life),
        pytest.param("nccl", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    for name, value in ON_ONE_GPU.items() if request.param == "nccl" else ():
        monkeypatch.setenv(name, str(value))
    return request.param


@pytest.fixture
def python(backend):
    return WARM_PYTHON if backend == "gloo" else PYTHON


@pytest.fixture
def pair(processes, python):
    def start(program, *arguments, **variables):
        port, variables = env.get_random_port(), variables | {"python": python}
        return [
            processes.rank(
                program, rank, 2, port, *arguments, NCCL_HOSTID=f"rank-{rank}", **variables
            )
            for rank in (0, 1)
        ]

    return start


def test_the_example_alone(processes, python, backend):
    assert f"on 1 rank(s) (none, {backend})" in processes.start(python, TRAIN).succeeds()


def test_the_example_under_mlenv_run(processes, backend):
    count = 2 if backend == "gloo" else 1
    output = processes.start(PYTHON, "-m", "mlenv", "run", "-n", count, TRAIN).succeeds()
    assert f"on {count} rank(s) (mlenv, {backend})" in output
    assert not re.search("mlenv:|mlenv run:|Warning|Traceback", output)


def test_two_ranks_train(pair, backend):
    assert f"on 2 rank(s) (env, {backend})" in "".join(each.succeeds() for each in pair(TRAIN))


@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
def test_values(pair, backend, is_named):
    for process in pair(LIFE, "values", *[backend] * is_named):
        assert process.succeeds().endswith("ok\n")


@pytest.mark.parametrize("wait", ["all_reduce", "recv", "ddp", "blocking", "graph"])
def test_a_stall(pair, backend, wait):
    variables = {"MLENV_STALL_WARNING": 3, "MLENV_STALL_LIMIT": 3}
    if wait in ("blocking", "graph") and backend == "gloo":
        pytest.skip("only NCCL has this wait")
    if wait == "blocking":
        wait, variables["TORCH_NCCL_BLOCKING_WAIT"] = "all_reduce", 1
    ranks = pair(RUNTIME / "stalling.py", wait, "asleep", 1, **variables)
    eventually(lambda: re.search("rank 1 on .* holds up .* in read_shard", output_of(ranks)), 90)
    if wait == "all_reduce":
        assert [process.wait(60) for process in ranks] == [124] * 2


def test_a_pipeline_is_no_stall(pair):
    for process in pair(LIFE, "pipeline", MLENV_STALL_LIMIT=3):
        assert process.succeeds().endswith("ok\n") and "mlenv:" not in process.output


def test_a_stop(pair):
    first, second = (each.succeeds() for each in pair(RUNTIME / "stopping.py", "evaluating"))
    assert first.splitlines()[-1] == second.splitlines()[-1] and "SIGTERM on rank 1" in first


def test_a_rank_that_raises(pair):
    ranks = pair(RUNTIME / "stalling.py", "all_reduce", "raised", 1, MLENV_STALL_LIMIT=5)
    assert ranks[1].wait(90) == 1 and ranks[0].wait(90)
    assert "with KeyError: 'no such shard'" in output_of(ranks)


@pytest.mark.usefixtures("finalising")
def test_a_rank_that_exits_waits_for_nobody_for_ever(pair):
    leaving, sleeping = pair(LIFE, "leaving")
    assert leaving.wait(90) == 1 and sleeping.popen.poll() is None


def test_spawn_after_the_device_has_started(processes, python):
    assert processes.start(python, LIFE, "spawning").succeeds().endswith("ok\n")


def test_the_preload_leaves_the_device_alone(processes, backend):
    command = (PYTHON, "-m", "mlenv", "run", "-n", 2, LIFE, "preloaded")
    output = processes.start(*command).succeeds()
    assert output.endswith("ok\n") and "fresh interpreter" not in output
