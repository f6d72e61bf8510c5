"""Signals to `mlenv run`, and a console that does not take its output."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support import PYTHON, eventually, is_running, script

COUNTING = """
    import os, signal, sys, time

    def note(number, _):
        os.write(1, f"got {signal.Signals(number).name}\\n".encode())

    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), note)
    print("pid", os.getpid())
    while not os.path.exists("stop"):
        time.sleep(0.01)
"""


@pytest.fixture
def run(processes):
    def start(source, *options, method="fork", **settings):
        command = ("mlenv", "run", "-n2", f"--start-method={method}", *options, script(source))
        return processes.start(*command, **settings)

    return start


def ranks_of(job):
    return eventually(lambda: len(pids := re.findall(r"pid (\d+)", job.output)) == 2 and pids)


def family(pid):
    children = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(each for child in " ".join(children).split() for each in family(int(child)))]


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_each_rank_gets_each_signal_once_and_stops_with_the_launcher(run, method):
    job = run(COUNTING, method=method)
    everyone = [job.popen.pid, *ranks_of(job)]
    job.popen.send_signal(signal.SIGTSTP)
    eventually(lambda: all(map(is_stopped, everyone)))
    job.popen.send_signal(signal.SIGCONT)
    eventually(lambda: not any(map(is_stopped, everyone)))

    sent = []

    def send(name, pids):
        sent.extend([name] * 2)
        for pid in pids:
            os.kill(pid, getattr(signal, name))
        eventually(lambda: job.output.count("got") >= len(sent))

    whole_job = family(job.popen.pid)
    assert len(whole_job) >= 4
    send("SIGUSR1", whole_job)
    send("SIGUSR2", reversed(whole_job))
    send("SIGTERM", whole_job)
    # Signals are passed on in order, so a second copy of those above would come before these.
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGINT", "SIGTERM"):
        send(name, [job.popen.pid])
    Path("stop").touch()
    assert re.findall(r"got (\w+)", job.succeeds()) == sent


def test_nohup_still_protects_the_job(processes):
    source = "import os, signal; os.kill(0, signal.SIGHUP); print(signal.getsignal(1).name)"
    job = processes.start("nohup", "mlenv", "run", "-n1", "--start-method=fork", script(source))
    assert job.succeeds() == "SIG_IGN\n"


SAVING = """
    import os, signal, sys, time

    def save(*_):
        print("saving")
        time.sleep({seconds})
        print("saved")
        sys.exit()

    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, save)
    print("pid", os.getpid())
    time.sleep(600)
"""


@pytest.mark.parametrize("to_all", [False, True])
def test_a_rank_may_save_after_another_has_died_of_sigterm(run, to_all):
    job = run(SAVING.format(seconds=1))
    ranks_of(job)
    for pid in reversed(family(job.popen.pid)) if to_all else [job.popen.pid]:
        os.kill(pid, signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM
    assert re.findall(r"sav\w+", job.output) == ["saving", "saved"]


def test_a_script_behind_a_shell_may_save(processes):
    words = ("sh", "-c", '"$@"; echo done', "sh", PYTHON, "-u", script(SAVING.format(seconds=0.5)))
    job = processes.start("mlenv", "run", "-n1", "--no-python", *words)
    eventually(lambda: "pid" in job.output)
    job.popen.terminate()
    assert job.wait() == 128 + signal.SIGTERM and "saving\nsaved\n" in job.output


def test_the_shutdown_timeout_says_what_it_waits_for_and_names_its_flag(run):
    job = run(SAVING.format(seconds=600), "--shutdown-timeout=1")
    ranks_of(job)
    job.popen.terminate()
    assert job.wait(20) == 128 + signal.SIGTERM
    assert re.search(r"1 s for rank 0 to end.\n.*killing rank 0.*--shutdown-timeout", job.output)


DEAF = """
    import os, signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored\\n"))
    print("pid", os.getpid())
    time.sleep(600)
"""


@pytest.mark.parametrize("last", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_deaf_ranks_end_after_a_second_ctrl_c_a_sigterm_or_the_launchers_death(run, last):
    job = run(DEAF, variables={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 0.2})
    pids = ranks_of(job)
    job.popen.send_signal(signal.SIGINT)
    eventually(lambda: job.output.count("ignored") == 2)
    job.popen.send_signal(last)
    assert job.wait(20) in (128 + signal.SIGKILL, -signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)), 10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_work_while_nobody_reads(run, number):
    source = """
        import os, sys
        print("pid", os.getpid(), file=sys.stderr)
        while not os.path.exists("go"):
            pass
        for _ in range(10**6):
            print("x" * 1000)
    """
    job = run(source, stdout=subprocess.PIPE)
    ranks_of(job)
    Path("go").touch()
    assert job.popen.stdout.read(1) == b"x"
    job.popen.send_signal(number)
    assert job.wait(30) == 128 + number
    job.popen.stdout.close()


def test_a_full_stdout_costs_one_line_and_no_work(run):
    source = "import os\nfor _ in range(9999): print('line')\nos.mkdir(os.environ['RANK'])"
    with open("/dev/full", "w") as full:
        (line,) = run(source, stdout=full).fails().splitlines()
    assert "cannot write to stdout: No space left" in line
    assert Path("0").exists() and Path("1").exists()


@pytest.mark.cluster
def test_scancel_signals_each_rank_once(cluster):
    line = ("srun", "-N1", "-n1", "-J", "counting", "mlenv", "run", "-n2", script(COUNTING))
    job = cluster("login", *line)
    ranks_of(job)
    step = cluster("login", "squeue", "-h", "-s", "-o", "%i").succeeds().strip()
    for count, name in enumerate(("USR1", "USR2", "TERM"), 1):
        cluster("login", "scancel", f"--signal={name}", step).succeeds()
        eventually(lambda count=count: job.output.count("got") >= 2 * count)
    rank = int(ranks_of(job)[0])
    for _ in ("supervisor", "zygote", "launcher"):
        rank = int(Path(f"/proc/{rank}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(rank, signal.SIGHUP)  # passed on after any second copy
    eventually(lambda: job.output.count("got SIGHUP") == 2)
    Path("stop").touch()
    assert re.findall(r"got SIG(\w+)", job.succeeds())[::2] == ["USR1", "USR2", "TERM", "HUP"]
    assert job.output.count("got") == 8
