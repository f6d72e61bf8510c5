import fcntl
import functools
import json
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import termios
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS
from support import PYTHON, captured, eventually, free_port, script


@pytest.fixture
def run_line(run):
    """For a program of a line or two, which needs no torch."""
    return lambda source, *flags, **options: run(script(source), *flags, **options)


@pytest.mark.parametrize("method", [pytest.param(None, marks=pytest.mark.life), "forkserver"])
def test_a_script_that_knows_nothing_of_mlenv_runs_as_under_python_and_torchrun(run, method):
    output = run("plain_torch.py", method=method, arguments=("-n", "--", "-h")).succeeds()
    path = str(PROGRAMS / "plain_torch.py")
    facts = [2.0, 1, [path, "-n", "--", "-h"], "__main__", path, bool(method), "thread"]
    assert output == f"FACTS {json.dumps(facts)} True\n" * 2


def test_it_sets_all_that_torchrun_does(run_line):
    output = run_line("import os; print(*os.environ)", "-n", 1).succeeds()
    missing = captured("torchrun-standalone").keys() - output.split()
    assert missing <= {"OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE"}


def test_a_users_variable_that_resembles_torchruns_is_kept(run_line):
    job = run_line("import os; print(os.environ['ROLE_ARN'])", variables={"ROLE_ARN": "mine"})
    assert job.succeeds() == "mine\n" * 2


def test_a_module_and_the_default_count(processes):
    script("import os, sys; print(__name__, os.environ['WORLD_SIZE'], sys.argv[1:])", "task.py")
    command = (PYTHON, "-m", "mlenv", "run", "-m", "task", "-m", "x")
    output = processes.start(*command, variables={"OMP_NUM_THREADS": 1}).succeeds()  # one import
    assert output == "__main__ 1 ['-m', 'x']\n"


def test_a_laptops_dotenv_file_changes_nothing_even_when_the_script_loads_it(run_line):
    Path(".env").write_text("RANK=3\nWORLD_SIZE=4\nINIT_METHOD=file:///no\nMLENV_LAUNCHER=none")
    source = """
        import dotenv, mlenv
        dotenv.load_dotenv()
        print(mlenv.get_rank(), mlenv.get_world_size(), mlenv.get_init_method())
    """
    output = run_line(source).succeeds()
    assert sorted(output.splitlines()) == ["0 2 env://", "1 2 env://"]


def test_a_port_in_time_wait_is_free_but_not_one_that_another_run_holds(run_line):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            server.accept()[0].close()
    source = "import os, time; print('port', os.environ['MASTER_PORT']); time.sleep(600)"
    first = run_line(source, "-n", 1, variables={"MASTER_PORT": port})
    assert eventually(lambda: first.output.endswith("\n") and first.output) == f"port {port}\n"
    second = run_line(source, "-n", 1, variables={"MASTER_PORT": port})
    eventually(lambda: f"MASTER_PORT={port} is not free" in second.output)


def test_master_port_is_used_if_it_is_free(run_line):
    source = "import os; print('port', os.environ['MASTER_PORT'])"
    free = free_port()
    assert run_line(source, "-n", 1, variables={"MASTER_PORT": free}).succeeds() == f"port {free}\n"
    with socket.create_server(("127.0.0.1", free)):
        output = run_line(source, "-n", 1, variables={"MASTER_PORT": free}).succeeds()
    assert f"MASTER_PORT={free} is not free" in output and f"port {free}" not in output


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with status 7"),
        ("1 / 0", 1, "rank 1 raised ZeroDivisionError"),
        ("exec('def (')", 1, "rank 1 raised SyntaxError"),
        ("os.abort()", 128 + signal.SIGABRT, "rank 1 was killed by SIGABRT"),
    ],
)
def test_the_status_is_the_first_failing_ranks(run, ending, status, words):
    source = f"import os, sys, time\n{ending} if os.environ['RANK'] == '1' else time.sleep(600)"
    job = run(script(source))
    assert job.wait(60) == status and words in job.output
    assert "mlenv/launch" not in job.output


def test_the_debug_log_follows_each_rank_and_shows_no_argument(run_line):
    source = "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)"
    output = run_line(source, arguments=["--key=hush"], variables={"MLENV_DEBUG": 1}).fails()
    steps = (
        "started a zygote",
        "started local rank 0 by spawn",
        "local rank 1 has exited with status 7",
        r"sending SIGTERM to local ranks \[0\]",
        "local rank 0 has exited with status -15",
    )
    assert re.search(".*".join(steps), output, re.DOTALL) and "hush" not in output


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("1 / 0", 1)])
def test_a_slow_exit_does_not_shift_the_blame(run, ending, status):
    job = run("slow_exit.py", arguments=[ending])
    assert job.wait() == status and re.search(r"mlenv run: .* rank 1 (exited|raised Z)", job.output)


@pytest.mark.parametrize("prefix", [False, True])
def test_lines_never_mix(run, prefix):
    flags = ("-n4", "--prefix") if prefix else ("-n4",)
    lines = run("long_lines.py", *flags).succeeds().splitlines()
    pattern = r"\[rank (\d)\] \1+" if prefix else r"(\d)\1*"
    assert all(re.fullmatch(pattern, line) for line in lines)
    first, *others = (sum(line.endswith(digit) for line in lines) for digit in "0123")
    # Rank 0's unfinished line shows at once, and is broken if the machine stalls it for long.
    assert first >= 151 and others == [151] * 3


def test_a_prefix_is_text(run_line):
    prefix = r"\033[1m\g<0>\1"
    variables = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": prefix + "${rank} "}
    job = run_line("print('a\\nb')", "-n1", "--tee=3", variables=variables)
    assert job.succeeds() == f"{prefix}0 a\n{prefix}0 b\n"


def test_stdout_and_stderr_stay_apart_and_only_rank_0_reads(run):
    Path("input").write_text("typed\n")
    source = (
        "import os, sys; print(os.environ['RANK'], repr(sys.stdin.read())); os.write(2, b'e\\n')"
    )
    with open("input") as stdin, open("out", "w") as stdout:
        assert run(script(source), stdin=stdin, stdout=stdout).succeeds() == "e\ne\n"
    assert sorted(Path("out").read_text().splitlines()) == ["0 'typed\\n'", "1 ''"]


def test_closed_standard_streams_do_no_harm(processes):
    program = script("print('lost'); open('ran', 'w').close()")
    assert processes.start("sh", "-c", f"mlenv run -n 1 {program} <&- >&-").succeeds() == ""
    assert Path("ran").exists()


def test_a_reader_that_leaves_ends_the_job(run):
    job = run(script("while True: print('line')"), stdout=subprocess.PIPE)
    job.popen.stdout.readline()
    job.popen.stdout.close()
    assert job.wait(30) == 128 + signal.SIGPIPE


@pytest.fixture
def on_terminal(run):
    """Runs a program on a terminal, and types each text once the one before it has shown."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 97, 0, 0))
    seen = bytearray()

    def has_shown(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    def converse(program, method, dialogue):
        job = run(program, method=method, stdin=theirs, stdout=theirs, stderr=theirs)
        for awaited, typed in dialogue.items():
            eventually(functools.partial(has_shown, awaited))
            os.write(ours, typed)
        return job.wait()

    yield converse
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_breakpoint_and_progress_bars_on_a_terminal(on_terminal, method):
    dialogue = {b"(Pdb) ": b"p answer\n", b"(True, 97)": b"c\n", b"0/2": b"\n", b"1/2": b"\n"}
    assert on_terminal("prompts.py", method, dialogue) == 0


def test_torchs_breakpoint_works_on_any_rank(on_terminal):
    dialogue = {b"(Pdb) ": b"up\n", b"dist.breakpoint(1)": b"p secret\n", b"222": b"c\n"}
    assert on_terminal("debugged.py", None, dialogue) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "needs a script"),
        (("-n", "0", "x.py"), "'0' is out of range"),
        (("--start-method", "thread", "x.py"), "thread"),
        (("absent.py",), "no file 'absent.py'"),
    ],
)
def test_bad_command_lines(processes, arguments, words):
    script("", "x.py")
    output = processes.start("mlenv", "run", *arguments).fails()
    assert words in output and "Traceback" not in output
