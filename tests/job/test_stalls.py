"""A stall names its rank, and what is no stall draws no word."""

import json
import os
import re
import shlex
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from support import PYTHON, ROOT, WARM_PYTHON, eventually, line_of, output_of

from mlenv import ConfigError, env
from mlenv.job.messages import Alarm, Answer, Trouble
from mlenv.job.stall_report import report
from mlenv.job.status import CollectiveId, State, Status, Wait

PROGRAMS = Path(__file__).with_name("programs")
STALLING, HEALTHY = PROGRAMS / "stalling.py", PROGRAMS / "healthy.py"
ASLEEP = f"{line_of(STALLING, '# asleep')} in read_shard"
COLLECTIVE = line_of(STALLING, "# the collective")
RECORDS_GLOO = torch.__version__ >= "2.8"


@pytest.fixture
def stall(processes):
    def start(wait="all_reduce", fault="asleep", culprit=2, size=3, **variables):
        variables = {"MLENV_STALL_WARNING": 1} | variables
        return processes.ranks(STALLING, size, wait, fault, culprit, **variables)

    return start


def report_saying(words, ranks):
    """On a busy machine a rank may still be on its way at the first one."""

    def find():
        reports = re.findall(r"(?m)^mlenv: .*\n(?:  .*\n)+", output_of(ranks))
        return next((text for text in reports if re.search(words, text, re.DOTALL)), None)

    try:
        return eventually(find, 40)
    except AssertionError:
        raise AssertionError(f"no report says {words!r}:\n{output_of(ranks)}") from None


def blames(rank, ranks, finding):
    who = rf"rank {rank} on \S+ \(pid {eventually(lambda: pid_of(ranks[rank]))}\)"
    if not finding.startswith("has failed"):
        who += r" holds up the job\. It"
    return rf"^mlenv: \d\d:\d\d:\d\d: {who} {finding}"


def pid_of(process):
    try:
        return process.pid
    except (OSError, ValueError):
        return None


@pytest.mark.parametrize(
    ("fault", "culprit", "finding"),
    [
        ("asleep", 2, rf"is at \S*{ASLEEP}"),
        ("stopped", 0, "does not answer: it is stopped"),
        ("stopped", 2, "does not answer: it is stopped"),
        ("gil", 0, "does not answer: it is stopped or cut off, or holds the GIL"),
        ("killed", 0, "has failed: its process has ended"),
        ("forked", 1, "has failed: its process has ended"),
        ("raised", 0, r"has failed at \S+ in raising.*, with KeyError: 'no such shard'"),
        ("raised", 2, r"has failed at \S+ in raising.*, with KeyError: 'no such shard'"),
        ("barrier", 0, "(called|waits in) barrier instead"),
        ("loader", 1, r"is waiting for a DataLoader worker \(pid \d+\), at \S+ in in_loader"),
        ("thread", 1, rf"is at \S*{ASLEEP}"),
    ],
)
def test_the_rank_at_fault_comes_first(stall, fault, culprit, finding):
    ranks = stall(fault=fault, culprit=culprit)
    number = r" \(collective 3\)" * RECORDS_GLOO
    report_saying(
        rf"{blames(culprit, ranks, finding)}.* in all_reduce{number}, at \S*{COLLECTIVE}", ranks
    )
    ranks[culprit].popen.kill()


@pytest.mark.parametrize(
    ("wait", "operation", "mark", "variables"),
    [
        ("recv", "recv", "# the receive", {}),
        ("send", "send", "# the send", {}),
        ("irecv", "Work.wait", "# the request", {}),
        ("new_group", "new_group", "# the new group", {}),
        ("work", "(Work.wait|all_reduce)", "# the handle", {}),
        ("work", "Work.wait", "# the handle", {"TORCH_FR_BUFFER_SIZE": 0}),
        ("functional", "(Work.wait|all_reduce)", "# the tensor", {}),
        ("ddp", "(backward|all_reduce)", "# DDP's pass", {}),
        ("fsdp", r"\w+", "# FSDP's pass", {}),
        ("all_reduce", r"\w+", "# the collective", {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
        ("all_reduce", "all_reduce", "# the collective", {"IN_THREAD": 1}),
    ],
)
def test_each_kind_of_wait_ends_at_the_limit(stall, wait, operation, mark, variables):
    if wait == "fsdp" and torch.__version__ < "2.6":
        pytest.skip("this torch's FSDP2 needs a GPU")
    ranks = stall(wait, culprit=1, size=2, MLENV_STALL_LIMIT=2, **variables)
    place = rf"rank 0 has waited \d+ s for it in {operation}.*, at \S*{line_of(STALLING, mark)}"
    report_saying(rf"{blames(1, ranks, 'is at')}.*{place}", ranks)
    assert [process.wait(60) for process in ranks] == [124] * 2


@pytest.mark.skipif(not RECORDS_GLOO, reason="this torch does not record gloo's collectives")
def test_another_shape_is_named(stall):
    ranks = stall(fault="shape")
    report_saying(blames(2, ranks, r"passed Float \[0\], against the others' Float \[1\]"), ranks)


@pytest.mark.skipif(not RECORDS_GLOO, reason="this torch does not record gloo's collectives")
def test_a_large_recorder_loses_no_alarm(stall):
    ranks = stall(
        size=2,
        culprit=1,
        MLENV_STALL_LIMIT=2,
        MLENV_STALL_WARNING=0,
        FILLS=1,
        TORCH_FR_BUFFER_SIZE=200_000,
    )
    assert [process.wait() for process in ranks] == [124] * 2
    assert re.search(blames(1, ranks, rf"is at \S*{ASLEEP}"), ranks[0].output)
    assert output_of(ranks).count("mlenv:") == 1


def test_at_the_limit_the_culprit_prints_its_stacks_under_any_launcher(stall):
    ranks = stall(fault="thread", size=2, culprit=1, MLENV_STALL_LIMIT=2)
    assert [process.wait(60) for process in ranks] == [124] * 2
    assert re.search(r"(?s)The stacks of rank 1:.* in barrier.* in read_shard", ranks[1].output)
    assert "stacks" not in ranks[0].output


def test_one_report_at_doubling_intervals_and_then_the_limit(stall):
    variables = {"MLENV_STALL_WARNING": 1.5, "MLENV_STALL_LIMIT": 5}
    ranks = stall(**variables, TORCHELASTIC_ERROR_FILE="error.json")
    assert [process.wait(60) for process in ranks] == [124] * 3
    waits = re.findall(r"ranks 0-1 have waited (\d+) s for it", output_of(ranks))
    assert len(waits) == output_of(ranks).count("mlenv:") <= 3 and int(waits[-1]) >= 5
    assert len(set(waits)) == len(waits) >= 2
    assert json.loads(Path("error.json").read_text())["message"]["message"].startswith("rank 2 on")


@pytest.mark.parametrize(("wait", "size"), [("all_reduce", 3), ("master_first", 2)])
def test_the_limit_holds_when_rank_0_is_stopped(stall, wait, size):
    stopped, *others = stall(wait, "stopped", 0, size, MLENV_STALL_WARNING=0, MLENV_STALL_LIMIT=1)
    assert all(process.wait(60) == 124 for process in others)
    assert output_of(others).count("mlenv:") == 1 and "rank 0 on" in output_of(others)
    stopped.popen.kill()


def test_the_timeout_holds_in_master_first_when_rank_0_is_stopped(stall):
    stopped, other = stall("master_first", "stopped", 0, 2, TIMEOUT=3, MLENV_STALL_WARNING=0)
    assert "Gave up in master_first(): it waits for rank 0" in other.fails()
    stopped.popen.kill()


def test_master_first_ends_when_rank_0_does(stall):
    assert [process.wait(60) for process in stall("master_first", "killed", 0)] == [-9, 1, 1]


@pytest.mark.usefixtures("finalising")
def test_a_timeout_names_the_rank_at_fault_once(stall):
    ranks = stall(MLENV_STALL_WARNING=600, TIMEOUT=4)
    assert all(process.fails() for process in ranks[:2])
    assert output_of(ranks).count("mlenv:") == 1
    report_saying(rf"{blames(2, ranks, 'is at')} \S*{ASLEEP}.*and that has failed", ranks)


@pytest.mark.usefixtures("finalising")
@pytest.mark.parametrize(
    ("wait", "recorded", "unrecorded"),
    [
        ("all_reduce", r"all_reduce \(collective 3\)", "all_reduce"),
        ("wrapped", r"all_reduce \(collective 3\)", "a collective"),
        ("ddp", r"all_reduce \(collective \d+\)", "a collective"),
        ("irecv", "communication", "communication"),
        ("monitored_barrier", "monitored_barrier", "monitored_barrier"),
    ],
)
def test_a_failure_is_not_laid_to_an_earlier_collective(stall, wait, recorded, unrecorded):
    ranks = stall(wait, culprit=1, size=2, MLENV_STALL_WARNING=600, TIMEOUT=4)
    assert ranks[0].fails()
    operation = recorded if RECORDS_GLOO else unrecorded
    report_saying(rf"{blames(1, ranks, 'is at')}.* in {operation}, at .*that has failed", ranks)


def test_a_chain_of_groups_leads_to_its_cause(stall):
    ranks = stall("chain", culprit=3, size=4)
    text = report_saying(rf"{blames(3, ranks, 'is at')}.*rank 1 has waited.*group 1", ranks)
    assert "rank 0" not in text


def test_a_mesh_dimension_has_its_name(stall):
    ranks = stall("mesh", culprit=3, size=4)
    dp, tp = ('mesh "dp"', 'mesh "tp"') if torch.__version__ >= "2.5" else ("group",) * 2
    report_saying(
        rf"{blames(3, ranks, 'is at')}(?=.*1 ha\w+ waited.*{dp}).*rank 2 has.*{tp}", ranks
    )


@pytest.mark.parametrize(
    ("phases", "variables"),
    [
        ("ddp one_call other_waits", {}),
        ("async_save early_all_reduce control_thread", {}),
        ("local_future imported_wait", {}),
        ("suspension", {}),
        ("one_call", {"IN_THREAD": 1}),
        ("evaluation local_evaluation evaluation_with_the_gil", {"TIMEOUT": 3}),
    ],
)
@pytest.mark.usefixtures("finalising")
def test_a_healthy_job_is_silent(processes, phases, variables):
    limit = {"MLENV_STALL_LIMIT": 3, "PYTHONWARNINGS": "ignore"}
    ranks = processes.ranks(HEALTHY, 2, *phases.split(), **limit, **variables)
    assert not re.search("mlenv:|Traceback", "".join(process.succeeds() for process in ranks))


@pytest.mark.parametrize(
    "case", ["collective", "condition", "timeout", "graph", "pipeline", "backward"]
)
def test_on_a_stand_in_for_nccl(processes, case):
    times = {"MLENV_STALL_WARNING": 600} if case == "timeout" else {"MLENV_STALL_LIMIT": 1.5}
    ranks = processes.ranks(PROGRAMS / "pretend_gpu.py", 2, case, **times)
    if case in ("pipeline", "backward"):
        assert [process.succeeds() for process in ranks] == [""] * 2
    elif case == "graph":  # which the recorder does not see
        assert "the stall limit does not apply" in "".join(each.succeeds() for each in ranks)
    else:
        report_saying(rf"{blames(1, ranks, 'is at')}.* in all_reduce \(collective 3\)", ranks)
        assert case == "timeout" or [process.wait(60) for process in ranks] == [124] * 2


def test_sampling_a_busy_thread_does_not_crash(processes):
    """FREE_THREADED_PYTHON names another Python to try, which needs only python-dotenv."""
    python, program = os.environ.get("FREE_THREADED_PYTHON", PYTHON), PROGRAMS / "sampling.py"
    output = processes.start(python, program, variables={"PYTHONPATH": ROOT}).succeeds()
    assert output.endswith(f"{line_of(program, '# the wait')}\n")


def test_a_later_init_sets_the_times():
    def work():
        with pytest.warns(UserWarning, match=r"init\(timeout=...\) has no effect"):
            env.init(stall_limit=1, timeout=5)
        torch.distributed.recv(torch.ones(1), 1 - env.get_rank())

    with pytest.raises(env.SpawnError, match=r"124|holds up|wait for each other"):
        env.spawn(work, 2, time_limit=120)


@pytest.mark.breaks_a_thread
@pytest.mark.parametrize(("part", "rank"), [("monitor", 0), ("monitor", 1), ("coordinator", 0)])
def test_a_thread_that_fails_says_so_and_nothing_waits_for_it(processes, part, rank):
    ranks = processes.ranks(PROGRAMS / "broken_thread.py", 3, part, rank)
    lines = "".join(process.succeeds(60) for process in ranks).splitlines()
    (line,) = set(lines) - {"done"}
    assert len(lines) == 4 and f"the {part} thread has failed (ZeroDivisionError" in line


def test_zero_turns_the_watch_off(stall):
    ranks = stall(MLENV_STALL_WARNING=0, TIMEOUT=2, size=2, culprit=1)
    assert "mlenv:" not in ranks[0].fails()


@pytest.mark.parametrize(
    ("variables", "verdict"),
    [({}, "ok +has seen a wait"), ({"MLENV_ROLL_CALL": 0}, "ok"), ({"MLENV_WATCH": 0}, "off")],
)
def test_doctor_tries_the_watch(processes, variables, verdict):
    first, _ = processes.ranks(Path(PYTHON).with_name("mlenv"), 2, "doctor", **variables)
    assert re.search(f"stall watch +{verdict}", first.succeeds())


@pytest.mark.parametrize("name", ["stall_warning", "stall_limit", "progress_limit"])
def test_bad_times(name):
    for time in (-1, "5", True, False):
        with pytest.raises(ConfigError, match=name):
            env.init(**{name: time})
    assert env.init(**{name: timedelta(0)}).world_size == 1


LAUNCHERS = {
    "torchrun": f"{WARM_PYTHON} {Path(PYTHON).with_name('torchrun')} --standalone "
    f"--nproc-per-node=3 --no-python {WARM_PYTHON}",
    "mlenv": f"mlenv run -n 3 --no-python {WARM_PYTHON}",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_launchers_last_words_name_the_rank_at_fault(processes, name):
    command = (*shlex.split(LAUNCHERS[name]), STALLING, "all_reduce", "asleep", 2)
    output = processes.start(*command, variables={"MLENV_STALL_LIMIT": 2}).fails()
    assert re.search("rank 2 on .* in read_shard", output.partition("so the ranks exit")[2])


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("wait", "fault", "rank"), [("all_reduce", "asleep", 2), ("master_first", "stopped", 0)]
)
def test_under_srun(cluster, wait, fault, rank):
    command = ("srun", "-N3", "--kill-on-bad-exit", WARM_PYTHON, STALLING, wait, fault, rank)
    job = cluster("login", *command, variables={"MLENV_STALL_LIMIT": 2})
    assert re.search(f"rank {rank} on node0{rank + 1} .* holds up the job", job.fails())


def test_the_report_of_a_thousand_ranks_is_a_few_lines():
    collective = CollectiveId("gloo", "0", 7)

    def status(rank):
        who = rank, f"node{rank // 8}", rank
        if rank < 800:
            wait = Wait("all_reduce", 120, is_certain=True, collective=collective)
            return Status(*who, State.WAITS, "train.py:88", wait=wait)
        if rank < 990:
            return Status(*who, State.RUNS, f"data.py:{rank % 40}")
        return Status(*who, State.SILENT if rank < 999 else State.FAILED)

    answers = {rank: Answer(1, status(rank)) for rank in range(1000)}
    text = report(Alarm(Trouble.STALL, 120, collective), 0, answers).text
    first, second, *_, last = lines = text.splitlines()
    assert "rank 999 on node124" in first and "ranks 990-998" in second
    assert (
        last
        == "  ranks 0-799 have waited 120 s for them in all_reduce (collective 7), at train.py:88."
    )
    assert len(lines) <= 10 and max(map(len, lines)) < 160
