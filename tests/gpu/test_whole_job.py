"""A job's life. Each case runs on gloo, and on NCCL with all ranks on one GPU (`./dev gpu`)."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from launch.journal import events
from support import PYTHON, ROOT, WARM_PYTHON, WARM_RUN, eventually, free_port, line_of

JOB = Path(__file__).with_name("programs") / "job.py"
ASLEEP = rf"is at \S*{line_of(JOB, '# asleep')} in read_shard"
MLENV = (PYTHON, "-m", "mlenv")  # `./dev gpu` has no `mlenv` command
SECONDS = 120  # after which a case has hung, and the next begins


class Place(NamedTuple):
    device: str
    python: str
    run: tuple
    limit: int  # seconds, above what a first collective takes there


CPU = Place("cpu", WARM_PYTHON, tuple(WARM_RUN.split()), 3)
GPU = Place("cuda", PYTHON, (*MLENV, "run"), 15)


@pytest.fixture(params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["gloo", "nccl"])
def place(request, isolated):
    os.environ.update(DEVICE=request.param.device, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["PYTHONWARNINGS"] = "ignore"  # torch's, such as that barrier() guesses the device
    return request.param


@pytest.fixture
def run(processes, place):
    def start(*arguments, flags="", size=2, launcher=None, **variables):
        command = (*(launcher or place.run), f"--nproc-per-node={size}", *flags.split())
        return processes.start(*command, JOB, *arguments, variables=variables)

    return start


def assert_silent(job):
    output = job.succeeds(SECONDS)
    assert output.endswith("done\n") and not re.search("mlenv( run)?:|Traceback", output), output
    return output


def first_ending(job):
    """Return how the first attempt has ended, of a job that has then finished."""
    assert "done\n" in job.succeeds(SECONDS)
    first, second = events("attempt_ended")
    assert second["result"] == "finished"
    return first


def test_two_ranks_can_share_the_device(run):
    assert_silent(run("shares"))


# Healthy, and silent


@pytest.mark.parametrize("binding", ["", "device_id"])
def test_plain_ddp_has_torchruns_loss(run, place, binding):
    torchrun = (PYTHON, "-m", "torch.distributed.run", "--standalone", "--no-python")
    control = run("ddp", binding, launcher=torchrun, flags=place.python, OMP_NUM_THREADS=1)
    expected = re.findall("loss .*", control.succeeds(SECONDS))
    output = assert_silent(run("ddp", binding, OMP_NUM_THREADS=1))
    assert re.findall("loss .*", output) == expected != []


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no FSDP2")
def test_the_compiled_fsdp_example_on_two_nodes(processes, place):
    flags = ("-n1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    # On the CPU, inductor's C++ would take longer than all other cases. `./dev signals` has it.
    variables = {"STEPS": 20, "COMPILE": int(place is GPU)}
    nodes = [
        processes.start(
            *place.run,
            *flags,
            f"--node-rank={node}",
            ROOT / "examples" / "fsdp.py",
            variables=variables | {"NCCL_HOSTID": f"host{node}"},
        )
        for node in range(2)
    ]
    output = "".join(node.succeeds(2 * SECONDS) for node in nodes)
    assert "finished 20 steps" in output and not re.search("mlenv( run)?:|Traceback", output)


@pytest.mark.parametrize("case", ["three_inits", "values"])
def test_with_init(run, case):
    assert_silent(run(case))


def test_master_first_outlasts_the_timeout(run, place):
    assert_silent(run("master_first", LONG=2 * place.limit))


def test_a_graph_is_captured_while_status_asks(processes, run):
    job_id = f"graph{free_port()}.server"
    job = run("captures_while_asked", PBS_JOBID=job_id)
    eventually(lambda: len(list(Path().glob("capturing-*"))) == 2, SECONDS)
    for _ in range(3):
        assert "2 ranks on 1 node" in processes.start(*MLENV, "status", job_id).succeeds(30)
    Path("asked").touch()
    assert_silent(job)


def test_steps_that_are_replayed_graphs_count_as_progress(run, place):
    assert_silent(run("replays", flags=f"--progress-limit={place.limit}", LONG=2 * place.limit))


def test_preloading_torch(run):
    assert_silent(run("shares", launcher=(*MLENV, "run"), flags="--preload=torch"))


def test_spawn_after_the_caller_has_used_the_device(processes, place):
    assert_silent(processes.start(place.python, JOB, "spawns"))


# Crashes, each with a restart

RESTART = "--max-restarts=1 --log-dir=logs"


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("exception", "raised KeyError"),
        ("kill", "SIGKILL"),
        ("memory", "memory"),
        ("assert", "IndexError|assert|SIGABRT"),
    ],
)
def test_a_crash(run, how, words):
    ending = first_ending(run("crashes", how, flags=RESTART))
    assert (ending["kind"], ending["rank"]) == ("failure", 1) and re.search(words, ending["cause"])


def test_new_ranks_wait_for_one_that_never_runs_its_handler(run):
    ending = first_ending(
        run("crashes_beside_a_deaf_rank", flags=f"{RESTART} --shutdown-timeout=3")
    )
    assert ending["rank"] == 1 and "KeyError" in ending["cause"]


# Stalls, each with the right rank


@pytest.mark.parametrize(
    ("case", "size", "finding"),
    [
        ("sleeps", 2, ASLEEP),
        ("mismatches", 3, "(called|waits in) (barrier|all_reduce).* instead"),
        ("mesh", 4, ASLEEP),
        ("pipeline", 2, ASLEEP),
    ],
    ids=["asleep", "mismatch", "mesh", "pipeline"],
)
def test_a_stall(run, place, case, size, finding):
    ending = first_ending(run(case, size=size, flags=f"{RESTART} --stall-limit={place.limit}"))
    assert (ending["kind"], ending["rank"]) == ("stall", size - 1)
    assert re.search(finding, ending["cause"])


def test_torchs_own_timeout_comes_first(run, place):
    # NCCL would otherwise wait a minute for its recorder's dump.
    quickly = {"TORCH_NCCL_DUMP_ON_TIMEOUT": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1000}
    ending = first_ending(run("times_out", flags=RESTART, LONG=place.limit + 1, **quickly))
    assert (ending["kind"], ending["rank"]) == ("stall", 1) and re.search(ASLEEP, ending["cause"])


# Settings


@pytest.mark.parametrize("when", ["launched", "before", "after"])
@pytest.mark.parametrize(
    ("key", "text", "effect"),
    [
        ("CUDA_VISIBLE_DEVICES", "-1", {"has gpu": False}),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64", {"split": 64 << 20}),
    ],
    ids=["visible devices", "allocator"],
)
def test_a_key_of_dotenv_is_in_effect_or_an_error(processes, place, key, text, effect, when):
    os.environ.pop(key, None)
    Path(".env").write_text(f"{key}={text}\n")
    start = (*place.run, "-n1") if when == "launched" else (place.python,)
    output = processes.start(*start, JOB, "settings", when, key).succeeds(SECONDS)
    found = json.loads(output.splitlines()[-1])
    if "refused" in found:
        assert when == "after" and f"{key} (from .env:1) comes too late" in found["refused"]
    else:
        expected = {key: text} | (effect if place is GPU else {})
        assert found.items() >= expected.items()
