"""Programs that never import mlenv, each as its framework's documentation would write it."""

import re
from pathlib import Path

import pytest
import torch
from support import PYTHON, free_port, line_of

PROGRAMS = Path(__file__).with_name("frameworks") / "unchanged"
ASLEEP = rf"\S*{line_of(PROGRAMS / 'shards.py', '# asleep')} in read_shard"
TORCHRUN = (PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
MLENV_RUN = ("mlenv", "run")
LIMIT = 8  # a framework still imports and builds much once it has a group
LIMITS = {"MLENV_STALL_WARNING": LIMIT, "MLENV_STALL_LIMIT": LIMIT, "MLENV_PROGRESS_LIMIT": LIMIT}
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}

has_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6")
each_program = pytest.mark.parametrize(
    "name",
    [
        pytest.param("fsdp", marks=has_fsdp2),
        pytest.param("lightning", marks=pytest.mark.frameworks),
        pytest.param("accelerate", marks=pytest.mark.frameworks),
        pytest.param("trainer", marks=pytest.mark.frameworks),
    ],
)


@pytest.fixture
def run(processes):
    def start(launcher, name, *arguments, **variables):
        program = PROGRAMS / f"with_{name}.py"
        command = (*launcher, "--nproc-per-node=2", "--max-restarts=1", program, *arguments)
        return processes.start(*command, variables=LOCAL | variables)

    return start


def results_in(output):
    results = sorted(re.findall(r"(?m)^RESULT .*", output))
    assert len(results) == 2, output
    return results


def assert_silent(output):
    assert not re.search(r"mlenv( run)?:|mlenv/\w+/\w+\.py", output), output


def assert_blames_rank_1(output):
    blame = rf"rank 1 on \S+ \(pid \d+\) holds up the job\. It is at {ASLEEP}"
    waiting = r"  rank 0 has waited \d+ s for it in .*, at \S*with_\w+\.py:\d+"
    assert re.search(rf"mlenv: [\d:]+ {blame}.*\n{waiting}", output), output
    assert output.count("past the stall limit, so the ranks exit") == 1, output


@each_program
def test_a_healthy_one_gives_torchruns_numbers_in_silence(run, name):
    expected = results_in(run(TORCHRUN, name).succeeds())
    output = run(MLENV_RUN, name, LONG=LIMIT + 2, **LIMITS).succeeds()
    assert results_in(output) == expected
    assert_silent(output)


@each_program
def test_after_a_crash_it_starts_again_and_gives_torchruns_numbers(run, name):
    expected = results_in(run(TORCHRUN, name).succeeds())
    output = run(MLENV_RUN, name, CRASHED="1").succeeds()
    assert "restart 1 of 1: rank 1 raised KeyError: 'label'" in output
    assert results_in(output) == expected


@each_program
def test_a_rank_that_hangs_is_named_and_the_job_starts_again(run, name):
    output = run(MLENV_RUN, name, HUNG="1", MLENV_STALL_LIMIT=LIMIT).succeeds()
    assert_blames_rank_1(output)
    assert results_in(output)


@each_program
def test_ranks_that_all_hang_are_located_and_start_again(run, name):
    output = run(MLENV_RUN, name, HUNG="01", **LIMITS).succeeds()
    report = rf"no rank has made progress for \d+ s\.\n  ranks 0-1 are at {ASLEEP}"
    assert re.search(report, output), output
    assert results_in(output)


@pytest.fixture
def replicas(processes, run):
    """Returns a function that runs two torchft groups, the second with `fault` in its variables."""

    def outputs(launcher, fault=None, **variables):
        address = f"127.0.0.1:{free_port()}"
        processes.start("torchft_lighthouse", "--min_replicas=2", f"--bind={address}")
        variables["TORCHFT_LIGHTHOUSE"] = f"http://{address}"
        first = run(launcher, "torchft", 0, **variables)
        second = run(launcher, "torchft", 1, **variables, **(fault or {}))
        return [first.succeeds(), second.succeeds()]

    return outputs


@pytest.mark.frameworks
def test_healthy_torchft_groups_give_torchruns_numbers_in_silence(replicas):
    expected = replicas(TORCHRUN)
    outputs = replicas(MLENV_RUN, LONG=LIMIT + 2, **LIMITS)
    assert list(map(results_in, outputs)) == list(map(results_in, expected))
    assert_silent("".join(outputs))


@pytest.mark.frameworks
def test_only_the_torchft_group_that_hangs_starts_again(replicas):
    healthy, hung = replicas(MLENV_RUN, {"HUNG": "1"}, MLENV_STALL_LIMIT=LIMIT)
    assert_blames_rank_1(hung)
    assert "may be for another job" in healthy and "mlenv run:" not in healthy, healthy
    assert results_in(hung) == results_in(healthy)
