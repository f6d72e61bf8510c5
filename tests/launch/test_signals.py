"""Signals to `mlenv run`, and a console that does not take its output."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from launch.helpers import METHODS, PROGRAMS, family, ranks_of, signal_members, status_of
from support import PYTHON, eventually, is_running, script


@pytest.mark.parametrize("method", METHODS)
def test_each_rank_gets_each_signal_once_and_stops_with_the_launcher(run, method):
    job = run("counts_signals.py", method=method)
    everyone = [job.pid, *ranks_of(job)]
    job.popen.send_signal(signal.SIGTSTP)
    eventually(lambda: all(status_of(pid)[0] == "T" for pid in everyone))
    job.popen.send_signal(signal.SIGCONT)
    eventually(lambda: all(status_of(pid)[0] != "T" for pid in everyone))

    sent = []

    def send(name, pids):
        sent.extend([name] * 2)
        signal_members(job, pids, getattr(signal, name))
        eventually(lambda: job.output.count("got") >= len(sent))

    whole_job = family(job.pid)
    assert len(whole_job) >= 4
    send("SIGUSR1", whole_job)
    send("SIGUSR2", reversed(whole_job))
    send("SIGTERM", whole_job)
    # Signals are passed on in order, so a second copy of those above would come before these.
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGINT", "SIGTERM"):
        send(name, [job.pid])
    Path("stop").touch()
    assert re.findall(r"got (\w+)", job.succeeds()) == sent


def test_nohup_still_protects_the_job(processes):
    source = "import os, signal; os.kill(0, signal.SIGHUP); print(signal.getsignal(1).name)"
    job = processes.start("nohup", "mlenv", "run", "-n1", script(source))
    assert job.succeeds() == "SIG_IGN\n"


def signal_job(job, number, *, to_all):
    pids = reversed(family(job.pid)) if to_all else [job.pid]
    signal_members(job, pids, number)


@pytest.mark.parametrize("to_all", [False, True])
def test_a_rank_may_save_after_another_has_died_of_sigterm(run, to_all):
    job = run("saves.py", arguments=("SIGTERM", 1))
    ranks_of(job)
    signal_job(job, signal.SIGTERM, to_all=to_all)
    assert job.wait() == 128 + signal.SIGTERM
    assert job.output.count("saving") == 5 and Path("saved").exists()


@pytest.mark.parametrize("to_all", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda n: n.name)
def test_a_script_behind_a_shell_may_save(processes, number, to_all):
    words = ("sh", "-c", '"$@" >> log; echo done', "sh", PYTHON, PROGRAMS / "saves.py")
    job = processes.start("mlenv", "run", "-n2", "--no-python", *words, number.name, 1)
    ranks_of(job)
    signal_job(job, number, to_all=to_all)
    assert job.wait() == 128 + number
    assert Path("log").read_text() == "saving\n" * 5 and Path("saved").exists()


def test_a_reader_that_dies_of_the_jobs_signal_costs_only_output(run, processes):
    job = run("saves.py", "-n1", arguments=("SIGUSR1", 1), stdout=subprocess.PIPE)
    with job.popen.stdout as pipe:
        tee = processes.start("tee", "log", stdin=pipe)
    ranks_of(job, 1)
    tee.popen.send_signal(signal.SIGUSR1)
    signal_job(job, signal.SIGUSR1, to_all=True)
    assert job.wait() == 0 and Path("saved").exists()


def test_the_shutdown_timeout_says_what_it_waits_for_and_names_its_flag(run):
    job = run("saves.py", "--shutdown-timeout=1", arguments=("SIGTERM", 600))
    ranks_of(job)
    job.popen.terminate()
    assert job.wait(20) == 128 + signal.SIGTERM
    assert re.search(r"1 s for rank 0 to end.\n.*killing rank 0.*--shutdown-timeout", job.output)


@pytest.fixture
def impatient_run(processes):
    """`mlenv run` with 0.5 s in place of the 30 s that ranks have by default after a failure."""
    source = """
        import sys
        from mlenv import cli
        from mlenv.launch import plan
        plan._SHUTDOWN_TIMEOUT = 0.5
        sys.exit(cli.main())
    """
    launcher = script(source, "launcher.py")
    return lambda *words: processes.start(PYTHON, launcher, "run", "-n2", *words)


STOPS_SLOWLY = (PROGRAMS / "stops_slowly.py",)


@pytest.mark.parametrize(
    ("other_rank", "to_all", "status"),
    [("None", False, 0), ("die()", False, 143), ("die()", True, 143), ("sys.exit(1)", True, 1)],
)
def test_a_sigterm_from_outside_starts_no_timer(impatient_run, other_rank, to_all, status):
    job = impatient_run(*STOPS_SLOWLY, 2, other_rank)
    ranks_of(job)
    signal_job(job, signal.SIGTERM, to_all=to_all)
    assert job.wait() == status and Path("saved").exists()


def test_nor_does_it_for_a_script_behind_a_shell(impatient_run):
    words = ("sh", "-c", '"$@"; echo done', "sh", PYTHON, PROGRAMS / "saves.py", "SIGTERM", 2)
    job = impatient_run("--no-python", *words)
    ranks_of(job)
    job.popen.terminate()
    assert job.wait() == 128 + signal.SIGTERM and Path("saved").exists()


def test_a_crash_after_the_sigterm_starts_the_timer(impatient_run):
    job = impatient_run(*STOPS_SLOWLY, 600, "time.sleep(1) or 1 / 0")
    ranks_of(job)
    job.popen.terminate()
    assert job.wait(30) == 1 and "killing rank 0" in job.output


def test_a_failure_alone_starts_the_timer(impatient_run):
    job = impatient_run(*STOPS_SLOWLY, 600, "None")
    ranks_of(job)
    signal_members(job, [int(Path("pid-1").read_text())], signal.SIGKILL)
    assert job.wait(30) == 128 + signal.SIGKILL and "killing rank 0" in job.output


def test_a_warning_that_comes_before_the_ranks_waits_for_their_handler(run):
    script("import os, time\nos.mkdir('importing')\ntime.sleep(1)", "slow.py")
    job = run(script((PROGRAMS / "counts_signals.py").read_text()), "--preload=slow")
    eventually(Path("importing").exists)
    job.popen.send_signal(signal.SIGUSR1)
    eventually(lambda: job.output.count("got SIGUSR1") == 2)
    Path("stop").touch()
    job.succeeds()


@pytest.mark.cluster  # for root
def test_a_stranger_with_the_id_of_an_ended_rank_is_left_alone(processes):
    namespace = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
    output = processes.start(*namespace, PYTHON, PROGRAMS / "reuses_a_pid.py").succeeds()
    assert "facts True 3 None\n" in output


@pytest.mark.parametrize("last", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_deaf_ranks_end_after_a_second_ctrl_c_a_sigterm_or_the_launchers_death(run, last):
    job = run("deaf.py", variables={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 0.2})
    ranks_of(job)
    everyone = family(job.pid)
    job.popen.send_signal(signal.SIGINT)
    eventually(lambda: job.output.count("ignored") == 2)
    job.popen.send_signal(last)
    assert job.wait(20) in (128 + signal.SIGKILL, -signal.SIGKILL)
    eventually(lambda: not any(map(is_running, everyone)), 10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_work_while_nobody_reads(run, number):
    job = run("floods.py", stdout=subprocess.PIPE)
    ranks_of(job)
    Path("go").touch()
    assert job.popen.stdout.read(1) == b"x"
    job.popen.send_signal(number)
    assert job.wait(30) == 128 + number
    job.popen.stdout.close()


def test_a_full_stdout_costs_one_line_and_no_work(run):
    source = "import os\nfor _ in range(9999): print('line')\nos.mkdir(os.environ['RANK'])"
    with open("/dev/full", "w") as full:
        (line,) = run(script(source), stdout=full).fails().splitlines()
    assert "cannot write to stdout: No space left" in line
    assert Path("0").exists() and Path("1").exists()


def test_a_full_log_directory_costs_one_line_and_no_work(run):
    Path("logs").mkdir()
    for rank in (0, 1):
        Path(f"logs/rank-{rank}.log").symlink_to("/dev/full")
    source = "import os\nfor _ in range(99): print('line')\nos.mkdir(os.environ['RANK'])"
    output = run(script(source), "--log-dir=logs").fails()
    (line,) = output.replace("line\n", "").splitlines()
    assert re.search(r"cannot write to \S+/logs/rank-\d.log: No space left", line)
    assert output.count("line\n") == 198 and Path("0").exists() and Path("1").exists()


@pytest.mark.cluster
def test_scancel_signals_each_rank_once(cluster):
    noting_pid = ("sh", "-c", 'echo $$ > launcher; exec "$@"', "sh")
    launcher = ("mlenv", "run", "-n2", PROGRAMS / "counts_signals.py")
    job = cluster("login", "srun", "-N1", "-n1", *noting_pid, *launcher)
    ranks_of(job)
    step = cluster("login", "squeue", "-h", "-s", "-o", "%i").succeeds().strip()
    for count, name in enumerate(("USR1", "USR2", "TERM"), 1):
        cluster("login", "scancel", f"--signal={name}", step).succeeds()
        eventually(lambda count=count: job.output.count("got") >= 2 * count)
    pid = int(Path("launcher").read_text())
    assert os.path.samefile(f"/proc/{pid}/cwd", "."), f"{pid} does not belong to this test"
    os.kill(pid, signal.SIGHUP)  # passed on after any second copy
    eventually(lambda: job.output.count("got SIGHUP") == 2)
    Path("stop").touch()
    assert re.findall(r"got SIG(\w+)", job.succeeds())[::2] == ["USR1", "USR2", "TERM", "HUP"]
    assert job.output.count("got") == 8
