import os
import random
import re
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
from support import WARM_PYTHON, eventually, output_of, script

from mlenv import ConfigError, NotSetError, env
from mlenv.job.stop_requests import Steps

PROGRAMS = Path(__file__).with_name("programs")
AGREEMENT, STOPPING = PROGRAMS / "stop_rounds.py", PROGRAMS / "stopping.py"
BROKEN_PART = PROGRAMS / "broken_part.py"


@pytest.mark.parametrize("with_group", [False, True])
def test_a_world_of_one(with_group):
    heard = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    ours = signal.getsignal(signal.SIGUSR1)
    env.stop_on(signal.SIGUSR1, signal.SIGINT)
    with_group and env.init()
    assert (env.should_stop(), env.get_stop_reason()) == (False, None)
    signal.raise_signal(signal.SIGUSR1)
    signal.raise_signal(signal.SIGINT)
    assert env.get_stop_reason() is None
    assert env.should_stop() and env.should_stop() and heard == [1]
    assert env.requeue() is False
    env.shutdown()
    assert signal.signal(signal.SIGUSR1, earlier) is ours
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert env.get_stop_reason() == "SIGUSR1 on rank 0"
    env.init()
    assert not env.should_stop()


@pytest.mark.parametrize(
    ("signals", "time_left"), [((signal.SIGKILL,), 1), (("TERM",), 1), ((0,), 1), ((), -1)]
)
def test_bad_arguments_change_nothing(signals, time_left):
    with pytest.raises(ConfigError, match=r"test_stopping\.py:\d+"):
        env.stop_on(signal.SIGUSR2, *signals, time_left=time_left)
    assert signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL


def test_a_larger_world_needs_a_group():
    env.set_dist(rank=1, world_size=2)
    for call in (env.should_stop, env.requeue):
        with pytest.raises(NotSetError, match=r"init\(\) first"):
            call()


@pytest.mark.parametrize("roll_call", [1, 0])
def test_ranks_that_are_far_apart_stop_at_the_same_call(processes, roll_call):
    started = processes.ranks(AGREEMENT, 3, 6, "--new-ports", MLENV_ROLL_CALL=roll_call)
    assert started[0].succeeds().startswith("6 of 6 agreed")
    assert [process.succeeds() for process in started[1:]] == ["", ""]


def steps_until_stop(on_step):
    for step in range(100_000):
        on_step(step)
        env.barrier()
        if env.should_stop():
            return step, env.get_stop_reason()


def test_a_rank_whose_thread_cannot_run_catches_up():
    import ctypes

    def on_step(step):
        if step == 3 and env.get_rank() == 1:
            threading.Timer(0.2, env.request_stop, ["full"]).start()
        if step == 3 and env.get_rank() == 2:
            ctypes.PyDLL(None).sleep(3)

    (result,) = set(env.spawn(steps_until_stop, 3, args=(on_step,), time_limit=120))
    assert result[1] == "full on rank 1"


def test_too_little_time_left_is_a_request():
    def on_step(step):
        if step == 0 and env.get_rank() == 1:
            os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 301)
            env.stop_on(time_left=300)

    (result,) = set(env.spawn(steps_until_stop, 2, args=(on_step,), time_limit=120))
    assert result[1] == "less than 300 s left on rank 1"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_every_process_spares_the_loaders_workers(processes, name, method):
    program = PROGRAMS / "signalled_loader.py"
    job = processes.start(WARM_PYTHON, program, name, method, stdin=subprocess.PIPE)
    for count in (1, 2):
        eventually(lambda count=count: job.output.count("ready") >= count or job.popen.poll(), 120)
        os.killpg(job.pid, getattr(signal, name))
    job.popen.communicate(b"\n", timeout=120)
    assert job.succeeds() == f"ready\nready\n{name} on rank 0 100\n"


def test_only_the_compilers_programs_start_with_the_signals_blocked(processes):
    source = """
        import signal, subprocess, sys
        from mlenv import env

        env.stop_on(signal.SIGUSR1, signal.SIGTERM)
        command = ["sh", "-c", "kill -USR1 $$; kill -TERM $$"]
        for caller in ("torch._inductor.cpp_builder", "train"):
            print(eval("subprocess.call(command)", globals() | {"__name__": caller}))
    """
    assert processes.python(source).succeeds() == f"0\n{-signal.SIGUSR1}\n"


@pytest.mark.breaks_a_thread
@pytest.mark.parametrize(
    "part",
    [
        "sampler",
        "stack",
        "recorder",
        "counts",
        "answer",
        "last-words",
        "report",
        "inquiries",
        "waiter",
        "releases",
        "activities",
        "socket",
        "poll",
    ],
)
def test_ranks_stop_together_whichever_part_of_the_watch_fails(processes, part):
    ranks = processes.ranks(BROKEN_PART, 3, part, 0)
    stops = {re.search(r"stopped at .*", process.succeeds())[0] for process in ranks}
    assert len(stops) == 1 and stops.pop().endswith("enough on rank 1")
    assert output_of(ranks).count("has failed (ZeroDivisionError") == 1


@pytest.mark.parametrize("case", ["compiled", "clock"])
def test_the_watch_takes_compiled_code_and_a_mocked_clock(processes, case):
    (stop,) = {process.succeeds() for process in processes.ranks(BROKEN_PART, 2, case, 0)}
    assert re.fullmatch(r"stopped at \d+: enough on rank 1\n", stop)


def test_an_array_task_is_requeued_alone_and_once(tmp_path):
    Path("scontrol").write_text('#!/bin/sh\n[ $1 = show ] || echo "$@" $(ls saved) >>calls\n')
    Path("scontrol").chmod(0o755)
    os.environ.update(SLURM_JOB_ID="7", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="3")
    os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

    def work():
        if env.get_rank() == 1:
            time.sleep(0.3)
            Path("saved").touch()
        return env.requeue(), env.requeue()

    assert env.spawn(work, 2, time_limit=120) == [(True, True)] * 2
    assert Path("calls").read_text() == "requeue 7_3 saved\n"


@pytest.mark.cluster
def test_slurms_refusal_is_told(cluster):
    job = cluster(
        "login", "srun", "-n2", WARM_PYTHON, script("import mlenv; mlenv.init(); mlenv.requeue()")
    )
    assert job.fails().count("Slurm refuses to requeue job") == 2
    assert "Only batch jobs" in job.output


def stops(ranks):
    """Return what each rank printed as its step and reason."""
    return [process.succeeds().strip() for process in ranks]


@pytest.mark.parametrize("roll_call", [1, 0])
@pytest.mark.parametrize("case", ["evaluating", "laps", "joining"])
def test_a_step_is_the_same_however_often_it_is_asked_about(processes, case, roll_call):
    (stop,) = set(stops(processes.ranks(STOPPING, 3, case, MLENV_ROLL_CALL=roll_call)))
    assert stop.endswith("SIGTERM on rank 1")


def test_positions_only_grow_and_repeats_keep_them():
    rng = random.Random(3)
    for _ in range(100):
        numbers = [rng.randint(-3, 6) for _ in range(20)]
        once, often, last = Steps(), Steps(), None
        for number in numbers:
            before = once.position
            assert once.advance(number) == (number != last) == (once.position > before)
            for repeat in [number, *rng.choices([number, None], k=rng.randint(0, 3))]:
                often.advance(repeat)
            last = number
            assert often.position == once.position


def test_a_step_must_be_a_whole_number():
    for step in (1.5, "3", True, 2**70):
        with pytest.raises(ConfigError, match="got no step"):
            env.should_stop(step)
    assert not any(env.should_stop(step) for step in (numpy.int64(3), torch.tensor(4), -1))


def test_the_report_names_unequal_counts_and_the_fix(processes):
    ranks = processes.ranks(STOPPING, 2, "counting", MLENV_STALL_LIMIT=2)
    assert [process.wait(60) for process in ranks] == [124] * 2
    counts = r"rank 0 stopped at call \d+; rank 1 only reached call \d+\. .* should_stop\(step\)"
    assert re.search(counts, output_of(ranks))


@pytest.mark.parametrize("leaving", ["0", "1", "3", "03"])
def test_the_ranks_that_remain_stop(processes, leaving):
    found = stops(processes.ranks(STOPPING, 4, "leaving", leaving))
    (stop,) = {text for rank, text in enumerate(found) if str(rank) not in leaving} - {""}
    assert stop.endswith("SIGTERM on rank 2")


def test_a_crash_does_not_lead_to_a_requeue(processes):
    first, *_ = processes.ranks(STOPPING, 3, "crashing")
    assert "in requeue" in first.fails()


@pytest.mark.parametrize(
    ("method", "size", "roll_call"),
    [("fork", 1, 1), ("fork", 2, 1), ("fork", 2, 0), ("spawn", 2, 1), ("forkserver", 1, 1)],
)
def test_a_request_in_a_loaders_worker_reaches_its_rank(processes, method, size, roll_call):
    """The warm rank has read TMPDIR before it is set here, and a fresh worker reads it after."""
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a fork server's socket
        variables = {"MLENV_ROLL_CALL": roll_call, "TMPDIR": folder}
        ranks = processes.ranks(STOPPING, size, "asking_in_worker", method, **variables)
        (stop,) = set(stops(ranks))
    assert re.fullmatch(rf"\d+ bad shard on rank {size - 1}", stop)


def test_stop_on_imports_no_torch(processes):
    source = "import sys, mlenv; mlenv.stop_on(15, time_left=1); print('torch' in sys.modules)"
    assert processes.python(source).succeeds() == "False\n"


@pytest.mark.parametrize(
    ("facts", "will_run", "is_asked"),
    [
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=None SuspendTime=None", 0, 0),
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=2026 SuspendTime=None", 1, 1),
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=2026 SuspendTime=2026", 0, 0),
        ("JobState=PENDING Reason=BeginTime Restarts=1", 1, 0),
    ],
)
def test_preemption_as_slurms_source_has_it(tmp_path, facts, will_run, is_asked):
    show = f"echo JobName=JobState=RUNNING; echo {facts}"
    Path("scontrol").write_text(f"#!/bin/sh\nif [ $1 = show ]; then {show}; else touch asked; fi")
    Path("scontrol").chmod(0o755)
    os.environ.update(SLURM_JOB_ID="7", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (env.requeue(), Path("asked").exists()) == (will_run, is_asked)
