import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import ROOT, TESTS, WARM_PYTHON, eventually, restart_requeued, script

from mlenv import ConfigError, NotSetError, env

AGREEMENT = TESTS / "programs" / "stop_rounds.py"
EXAMPLES = ROOT / "examples"
# The first run is slowed down, or it could end before the signal comes.
PACED = f"""
    import runpy, time
    from mlenv import env

    if not env.get_restart_count():
        env.should_stop = lambda real=env.should_stop: time.sleep(0.5) or real()
    runpy.run_path("{EXAMPLES}/preemptible.py", run_name="__main__")
"""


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
    port = env.get_random_port()
    started = [
        processes.rank(AGREEMENT, r, 3, port, 6, MLENV_ROLL_CALL=roll_call) for r in range(3)
    ]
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


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_every_process_spares_the_loaders_workers(processes, name):
    program = script(f"""
        import multiprocessing, signal, time, torch
        from mlenv import env

        env.stop_on(signal.{name})
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
        next(batches), next(batches), print("ready", flush=True)
        while not env.should_stop():
            next(batches)
        print(env.get_stop_reason(), len([next(batches) for _ in range(100)]))
        child = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
        child.start()
        time.sleep(0.2)
    """)
    job = processes.start(WARM_PYTHON, program)
    eventually(lambda: "ready" in job.output)
    os.killpg(job.pid, getattr(signal, name))
    assert job.succeeds(60) == f"ready\n{name} on rank 0 100\n"


def test_an_array_task_is_requeued_alone_and_once(tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls saved) >>calls\n')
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


@pytest.mark.cluster
@pytest.mark.parametrize("command", [WARM_PYTHON, "mlenv run -n 1"], ids=["python", "mlenv"])
def test_the_example_is_preempted_and_ends_as_if_it_never_was(cluster, processes, command):
    script(PACED, "preemptible.py")
    batch = (EXAMPLES / "preemptible.sbatch").read_text()
    Path("job").write_text(batch.replace("bad-exit python", f"bad-exit {command}"))
    os.environ["STEPS"] = "60"
    job = cluster("login", "sbatch", "--parsable", "-o", "out", "job").succeeds().strip()

    def printed(words):
        return Path("out").exists() and words in Path("out").read_text()

    eventually(lambda: printed("step 1:"), 120)
    cluster("login", "scancel", "--signal=USR1", job).succeeds()
    restart_requeued(cluster, job)
    eventually(lambda: printed("finished 60 steps"), 150)
    output = Path("out").read_text()
    first, second = re.findall(r"stopped at step (\d+): SIGUSR1 on rank", output)
    assert first == second and f"resumed at step {first}" in output and "Traceback" not in output

    port = env.get_random_port()
    for process in [
        processes.rank(EXAMPLES / "preemptible.py", r, 2, port, CHECKPOINT="whole.pt")
        for r in (0, 1)
    ]:
        process.succeeds()
    resumed, whole = (torch.load(name)["network"] for name in ("checkpoint.pt", "whole.pt"))
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
