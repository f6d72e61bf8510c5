"""A stall names its rank, with plain processes and under each launcher."""

import re
import shlex
from datetime import timedelta
from pathlib import Path

import pytest
from support import PYTHON, WARM_PYTHON, WARM_RUN, eventually, script

from mlenv import ConfigError, env
from mlenv.runtime.messages import Alarm, Goodbye, Status
from mlenv.runtime.stall_report import report

PROGRAM = """
    import ctypes, os, signal, time, torch, torch.distributed as dist
    from mlenv import env

    def read_shard():
        time.sleep(600)

    with env.init({options}) as ctx:
        {before}
        dist.all_reduce(torch.ones(1))
        if ctx.rank == {culprit}:
            {fault}
        {collective}
"""
FAULT, COLLECTIVE = "program.py:12", "program.py:13"


def program(
    fault, culprit=2, collective="dist.all_reduce(torch.ones(1))", before="pass", **options
):
    options = ", ".join(f"{k}={v}" for k, v in ({"stall_warning": 1} | options).items())
    return script(PROGRAM.format(**locals()))


@pytest.fixture
def start(processes):
    def start_ranks(path, size=3, **variables):
        port = env.get_random_port()
        return [processes.rank(path, rank, size, port, **variables) for rank in range(size)]

    return start_ranks


def output_of(ranks):
    return "".join(process.output for process in ranks)


def report_saying(words, ranks):
    """On a busy machine a rank may answer too late for the first one."""

    def find():
        reports = re.findall(r"(?m)^mlenv: .*\n(?:  .*\n)+", output_of(ranks))
        return next((text for text in reports if words in text), None)

    return eventually(find)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("read_shard()", f"has not reached it. It is at program.py:6 in read_shard, from {FAULT}."),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "does not answer: it is stopped"),
        ("ctypes.PyDLL(None).sleep(600)", "does not answer: it is stopped or cut off, or holds"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "does not answer: its process has ended"),
        ("raise KeyError", f"has left the job with KeyError at {FAULT}"),
        ("dist.barrier()", f"called barrier instead. It is at {FAULT}"),
    ],
    ids=["asleep", "stopped", "gil", "killed", "raised", "other-collective"],
)
def test_the_rank_at_fault_is_named(start, fault, finding, culprit):
    ranks = start(program(fault, culprit))
    text = report_saying(finding, ranks)
    assert re.search(
        rf"rank {culprit} on \S+ \(pid {ranks[culprit].pid}\) {re.escape(finding)}", text
    )
    assert "all_reduce (collective 3)" in text and f"at {COLLECTIVE}" in text
    ranks[culprit].popen.kill()


def test_another_shape_is_named(start):
    """Gloo aborts on a message that is too long, and waits for one that never comes."""
    ranks = start(program("dist.all_reduce(torch.ones(0)); time.sleep(600)"))
    assert "rank 2 on" in report_saying("passed Float [0], against the others' Float [1]", ranks)


def test_one_report_at_doubling_intervals_and_then_the_limit(start):
    ranks = start(program("read_shard()", stall_warning=1.5, stall_limit=5))
    assert [process.wait(60) for process in ranks] == [124] * 3
    waits = re.findall(r"mlenv: ranks 0-1 have waited (\d+) s in all_reduce", output_of(ranks))
    assert len(waits) == output_of(ranks).count("mlenv:") <= 3 and int(waits[-1]) >= 5
    assert len(set(waits)) == len(waits) >= 2


def test_the_limit_holds_when_rank_0_is_stopped(start):
    stopped, *others = start(program("os.kill(os.getpid(), signal.SIGSTOP)", 0, stall_limit=1))
    assert all(process.wait(60) for process in others)
    assert output_of(others).count("mlenv:") == 1 and "rank 0 on" in output_of(others)
    stopped.popen.kill()


@pytest.mark.usefixtures("finalising")
def test_a_timeout_names_the_rank_at_fault_once(start):
    ranks = start(program("read_shard()", stall_warning=600, timeout=4))
    assert all(process.fails() for process in ranks[:2])
    assert output_of(ranks).count("mlenv:") == 1
    assert re.search("rank 2 on .* has not reached it. It is at program.py:6", output_of(ranks))


def test_ddp(start):
    before = "loss = (m := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))"
    text = report_saying(
        "in read_shard", start(program("read_shard()", 1, "loss(torch.ones(1)).backward()", before))
    )
    assert "ranks 0, 2 have waited" in text and "rank 1 on" in text and "in read_shard" in text


def test_a_subgroup_and_the_chain_behind_it(start):
    before = "groups = dist.new_group([1, 2]), dist.new_group([2, 3])"
    collective = "dist.barrier(groups[ctx.rank - 1]) if ctx.rank else time.sleep(600)"
    ranks = start(program("read_shard()", 3, collective, before), size=4)
    text = report_saying("in read_shard", ranks)
    assert re.search(r"rank 3 on .* It is at program.py:6 in read_shard", text)
    assert re.search(r"barrier \(collective 1 of group [12]\)", text) and "rank 0" not in text


HEALTHY = """
    import os, time, torch, torch.distributed as dist
    from mlenv import env

    with env.init(stall_warning=3, timeout=5) as ctx:
        for _ in range(10):
            for work in [dist.all_reduce(torch.ones(n), async_op=True) for n in (300_000, 1)]:
                work.wait()
        if (pid := os.fork()) == 0:
            raise SystemExit
        os.waitpid(pid, 0)
        time.sleep(3.5)
        with env.master_first(local=LOCAL):
            time.sleep(6 if ctx.is_master else 0)
    time.sleep(0 if ctx.is_master else 0.5)
"""


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.usefixtures("finalising")
def test_a_healthy_job_is_silent_and_master_first_outlasts_the_timeout(start, local):
    source = HEALTHY.replace("LOCAL", str(local)).replace("raise SystemExit", "os._exit(0)")
    assert [process.succeeds() for process in start(script(source))] == [""] * 3


def test_master_first_ends_when_the_master_does(start):
    ranks = start(program("pass", collective="with env.master_first(): os._exit(3)"))
    assert [process.wait(60) for process in ranks] == [3, 1, 1]


def test_a_forked_child_does_not_hide_its_ranks_death(start):
    fault = "os.fork() and os.kill(os.getpid(), 9); time.sleep(5); os._exit(0)"
    ranks = start(program(fault))
    assert "have waited" in report_saying("its process has ended", ranks)


def test_zero_turns_the_watch_off(start):
    ranks = start(program("time.sleep(1.5)", stall_warning=None), MLENV_STALL_WARNING=0)
    assert [process.succeeds() for process in ranks] == [""] * 3


@pytest.mark.parametrize("how", ["TORCH_FR_BUFFER_SIZE", "MLENV_ROLL_CALL"])
def test_where_the_watch_is_blind_doctor_and_a_limit_say_so(processes, how):
    doctor, port = Path(PYTHON).with_name("mlenv"), env.get_random_port()
    variables = {how: 0, "MLENV_STALL_LIMIT": 60}
    master, _ = (processes.rank(doctor, rank, 2, port, "doctor", **variables) for rank in (0, 1))
    assert re.search("stall watch +off", master.succeeds())
    assert "the stall limit has no effect" in master.output


@pytest.mark.parametrize("name", ["stall_warning", "stall_limit"])
def test_bad_times(name):
    for time in (-1, "5", True, False):
        with pytest.raises(ConfigError, match=name):
            env.init(**{name: time})
    assert env.init(**{name: timedelta(0)}).world_size == 1


LAUNCHERS = [
    f"{WARM_PYTHON} {Path(PYTHON).with_name('torchrun')} --standalone --nproc-per-node=3 "
    f"--no-python {WARM_PYTHON}",
    f"{WARM_RUN} -n 3",
]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=["torchrun", "mlenv"])
def test_under_a_launcher(processes, launcher):
    job = processes.start(*shlex.split(launcher), program("read_shard()", stall_limit=1))
    assert re.search("rank 2 on .* in read_shard", job.fails())


@pytest.mark.cluster
def test_under_srun(cluster):
    job = cluster("login", "srun", "-N3", WARM_PYTHON, program("read_shard()", stall_limit=1))
    assert re.search("rank 2 on node03 .* in read_shard", job.fails())


def test_the_report_of_a_thousand_ranks_is_a_few_lines():
    waiting = Status(1, "train.py:88", "0", "all_reduce", "", "all_reduce", "0", 7, 120_000)
    statuses = dict.fromkeys(range(800), waiting)
    statuses |= {rank: Status(1, f"data.py:{rank % 40}", "0") for rank in range(800, 990)}
    absent = dict.fromkeys(range(990, 999)) | {999: Goodbye()}
    places = {rank: f"node{rank // 8} (pid {rank})" for rank in range(1000)}
    lines = report(Alarm("0", 7, False, False), 0, statuses, absent, places).splitlines()
    assert (
        lines[0]
        == "mlenv: ranks 0-799 have waited 120 s in all_reduce (collective 7), at train.py:88."
    )
    assert "rank 999 on node124" in lines[1] and "ranks 990-998" in lines[2]
    assert len(lines) <= 10 and max(map(len, lines)) < 160
