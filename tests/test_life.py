"""A job's whole life, with the same bodies on gloo and, for `./dev gpu`, on NCCL.

Every warning is an error here, and a healthy job's output is compared whole.
Several NCCL ranks share one GPU by taking each for a host of its own.
"""

import re

import pytest
import torch
from support import (
    PYTHON,
    ROOT,
    TESTS,
    TRAIN,
    WARM_PYTHON,
    eventually,
    free_port,
    output_of,
    script,
)

LIFE, JOB = TESTS / "programs" / "life.py", TESTS / "job" / "programs"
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
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    return request.param


@pytest.fixture
def python(backend):
    return WARM_PYTHON if backend == "gloo" else PYTHON


@pytest.fixture
def pair(processes, python):
    def start(program, *arguments, **variables):
        port, variables = free_port(), variables | {"python": python}
        return [
            processes.rank(
                program, rank, 2, port, *arguments, NCCL_HOSTID=f"rank-{rank}", **variables
            )
            for rank in (0, 1)
        ]

    return start


def trained(ranks, launcher, backend):
    """Return a pattern for all that the example prints."""
    epochs = r"(.* epoch \d: loss [\d.]+\n){4}"
    result = rf"loss [\d.]+ -> [\d.]+; equal weights on {ranks} rank\(s\) \({launcher}, {backend}\)"
    return f"{epochs}{result}\n"


def mlenv_run(processes, *arguments):
    return processes.start(PYTHON, "-m", "mlenv", "run", *arguments).succeeds()


def test_the_example_alone(processes, python, backend):
    output = processes.start(python, TRAIN).succeeds()
    assert re.fullmatch(trained(1, "none", backend), output), output


def test_the_example_under_mlenv_run(processes, backend):
    count = 2 if backend == "gloo" else 1
    output = "".join(sorted(mlenv_run(processes, "-n", count, TRAIN).splitlines(keepends=True)))
    assert re.fullmatch(trained(count, "mlenv", backend), output), output


def test_the_readmes_script_under_mlenv_run(processes, backend):
    count = 2 if backend == "gloo" else 1
    source = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    lines = mlenv_run(processes, "-n", count, script(source)).splitlines()
    assert sorted(lines) == [*(f"{n} 0.0003" for n in range(count)), f"trained on {count} rank(s)"]


@pytest.mark.quick
def test_two_ranks_train(pair, backend):
    master, other = (process.succeeds() for process in pair(TRAIN))
    assert re.fullmatch(trained(2, "env", backend), master) and not other, master + other


@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
def test_values(pair, backend, is_named):
    for process in pair(LIFE, "values", *[backend] * is_named):
        assert process.succeeds() == "ok\n"


@pytest.mark.parametrize("wait", ["all_reduce", "recv", "ddp", "blocking", "graph", "condition"])
def test_a_stall(pair, backend, wait):
    variables = {"MLENV_STALL_WARNING": 3, "MLENV_STALL_LIMIT": 3}
    if wait in ("blocking", "graph", "condition") and backend == "gloo":
        pytest.skip("only NCCL has this wait")
    if wait == "blocking":
        wait, variables["TORCH_NCCL_BLOCKING_WAIT"] = "all_reduce", 1
    ranks = pair(JOB / "stalling.py", wait, "asleep", 1, **variables)
    eventually(lambda: re.search("rank 1 on .* holds up .* in read_shard", output_of(ranks)), 90)
    if wait in ("all_reduce", "condition"):
        assert [process.wait(60) for process in ranks] == [124] * 2


def test_a_pipeline_is_no_stall(pair):
    for process in pair(LIFE, "pipeline", MLENV_STALL_LIMIT=3):
        assert process.succeeds() == "ok\n"


@pytest.mark.quick
def test_a_stop(pair):
    first, second = (each.succeeds() for each in pair(JOB / "stopping.py", "evaluating"))
    assert first == second and re.fullmatch(r"\d+ SIGTERM on rank 1\n", first)


@pytest.mark.quick
def test_a_rank_that_raises(pair):
    ranks = pair(JOB / "stalling.py", "all_reduce", "raised", 1, MLENV_STALL_LIMIT=5)
    assert ranks[1].wait(90) == 1 and ranks[0].wait(90)
    assert "with KeyError: 'no such shard'" in output_of(ranks)


@pytest.mark.usefixtures("finalising")
def test_a_rank_that_exits_does_not_wait_for_ranks_that_wait_for_it(pair):
    leaving, _ = pair(LIFE, "leaving")
    assert leaving.wait(90) == 1


@pytest.mark.usefixtures("finalising")
@pytest.mark.parametrize("end", ["exit", "with"])
def test_a_rank_at_its_end_waits_in_silence_while_rank_0_saves(pair, backend, end):
    if (backend, end) == ("gloo", "exit") and torch.__version__ < "2.8":
        pytest.skip("this torch cannot tell that a collective of gloo's is pending")
    assert [process.succeeds() for process in pair(LIFE, "saving", end)] == ["ok\n"] * 2


def test_a_group_that_cannot_be_destroyed_says_why(pair):
    ranks = pair(LIFE, "holding_a_graph")
    eventually(lambda: all("or a CUDA graph" in process.output for process in ranks), 90)


def test_leaving_lets_the_last_collective_finish(pair):
    assert [process.succeeds() for process in pair(LIFE, "unfinished_kernel")] == ["ok\n"] * 2


def test_spawn_after_the_device_has_started(processes, python):
    assert processes.start(python, LIFE, "spawning").succeeds() == "ok\n"


def test_the_preload_leaves_the_device_alone(processes, backend):
    assert mlenv_run(processes, "-n", 2, LIFE, "preloaded") == "ok\n"
