import fcntl
import gzip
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
import zipfile
from pathlib import Path

import pytest
from support import PYTHON, captured, eventually, script

from mlenv import env


@pytest.fixture
def run(processes):
    """Most of these scripts need no torch, and start sooner without the zygote."""

    def start(source, *options, method="fork", arguments=(), **settings):
        command = ("mlenv", "run", f"--start-method={method}", *(options or ("-n", 2)))
        return processes.start(*command, script(source), *arguments, **settings)

    return start


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_script_that_knows_nothing_of_mlenv_runs_as_under_python_and_torchrun(run, method):
    Path("sibling.py").write_text("")
    source = """
        import atexit, gzip, json, os, pickle, sys, threading, time, zipfile
        early = "torch" in sys.modules
        import sibling, torch, torch.distributed as dist

        class Own: ...

        dist.init_process_group()
        total = torch.ones(1)
        dist.all_reduce(total)
        rank = dist.get_rank()
        left_open, packed = open(f"open{rank}", "w"), gzip.open(f"gz{rank}", "wt")
        left_open.write("text"), packed.write("text")
        archive = zipfile.ZipFile(f"zip{rank}", "w")
        archive.writestr("name", "text")
        facts = [total.item(), torch.get_num_threads(), sys.argv, __name__, __file__, early]
        threading.Thread(target=lambda: (time.sleep(0.2), facts.append("thread"))).start()
        atexit.register(lambda: print("FACTS", json.dumps(facts), bool(pickle.dumps(Own()))))
        dist.barrier()
        dist.destroy_process_group()
    """
    output = run(source, method=method, arguments=("-n", "--", "-h")).succeeds()
    path = str(Path("program.py").resolve())
    facts = [2.0, 1, [path, "-n", "--", "-h"], "__main__", path, method != "spawn", "thread"]
    assert output.count(f"FACTS {json.dumps(facts)} True") == 2
    assert Path("open1").read_bytes() == gzip.decompress(Path("gz1").read_bytes()) == b"text"
    assert zipfile.ZipFile("zip1").read("name") == b"text"


def test_it_sets_all_that_torchrun_does(run):
    output = run("import os; print(*os.environ)", "-n", 1).succeeds()
    of_its_agent = {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    missing = captured("torchrun-standalone").keys() - output.split()
    assert missing <= {"OMP_NUM_THREADS", *of_its_agent}


def test_a_users_variable_that_resembles_torchruns_is_kept(run):
    job = run("import os; print(os.environ['ROLE_ARN'])", "-n", 1, variables={"ROLE_ARN": "mine"})
    assert job.succeeds() == "mine\n"


def test_a_module_and_the_default_count(processes):
    script("import os, sys; print(__name__, os.environ['WORLD_SIZE'], sys.argv[1:])", "task.py")
    command = (PYTHON, "-m", "mlenv", "run", "-m", "task", "-m", "x")
    output = processes.start(*command, variables={"OMP_NUM_THREADS": 1}).succeeds()  # one import
    assert output == "__main__ 1 ['-m', 'x']\n"


def test_a_laptops_dotenv_file_changes_nothing_even_when_the_script_loads_it(run):
    Path(".env").write_text("RANK=3\nWORLD_SIZE=4\nINIT_METHOD=file:///no\nMLENV_LAUNCHER=none")
    source = """
        import dotenv, mlenv
        dotenv.load_dotenv(override=True)
        print(mlenv.get_rank(), mlenv.get_world_size(), mlenv.get_init_method())
    """
    output = run(source).succeeds()
    assert sorted(re.findall(r"(?m)^\d.*", output)) == ["0 2 env://", "1 2 env://"]
    assert output.count("ignoring MLENV_LAUNCHER=none (from .env:4)") == 2


def test_a_port_in_time_wait_is_free_but_not_one_that_another_run_holds(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            server.accept()[0].close()
    source = "import os, time; print('port', os.environ['MASTER_PORT']); time.sleep(600)"
    first = run(source, "-n", 1, variables={"MASTER_PORT": port})
    assert eventually(lambda: first.output.endswith("\n") and first.output) == f"port {port}\n"
    second = run(source, "-n", 1, variables={"MASTER_PORT": port})
    eventually(lambda: f"MASTER_PORT={port} is not free" in second.output)


def test_master_port_is_used_if_it_is_free(run):
    source, free = "import os; print('port', os.environ['MASTER_PORT'])", env.get_random_port()
    assert run(source, "-n", 1, variables={"MASTER_PORT": free}).succeeds() == f"port {free}\n"
    with socket.create_server(("127.0.0.1", free)):
        output = run(source, "-n", 1, variables={"MASTER_PORT": free}).succeeds()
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
    job = run(source)
    assert job.wait(60) == status and words in job.output
    assert "mlenv/workers" not in job.output


def test_a_slow_exit_does_not_shift_the_blame(run):
    source = """
        import atexit, sys, time
        from mlenv import env

        with env.init() as ctx:
            if ctx.rank == 1:
                atexit.register(time.sleep, 1)
                sys.exit(7)
            env.barrier()
    """
    assert run(source, method="forkserver").wait() == 7


@pytest.mark.parametrize("prefix", [False, True])
def test_lines_never_mix(run, prefix):
    source = """
        import os, random
        digit, chance = os.environ["RANK"].encode(), random.Random(os.environ["RANK"])
        for _ in range(150):
            stream = chance.choice((1, 2))
            for _ in range(3):
                os.write(stream, digit * chance.choice((1, 5000)))
            os.write(stream, b"\\n")
        os.write(1, digit)
    """
    lines = run(source, "-n", 4, *(["--prefix"] if prefix else [])).succeeds().splitlines()
    pattern = r"\[rank (\d)\] \1+" if prefix else r"(\d)\1*"
    assert all(re.fullmatch(pattern, line) for line in lines)
    first, *others = (sum(line.endswith(digit) for line in lines) for digit in "0123")
    # Rank 0's unfinished line shows at once, and is broken if the machine stalls it for long.
    assert first >= 151 and others == [151] * 3


def test_stdout_and_stderr_stay_apart_and_only_rank_0_reads(run):
    Path("input").write_text("typed\n")
    source = (
        "import os, sys; print(os.environ['RANK'], repr(sys.stdin.read())); os.write(2, b'e\\n')"
    )
    with open("input") as stdin, open("out", "w") as stdout:
        assert run(source, stdin=stdin, stdout=stdout).succeeds() == "e\ne\n"
    assert sorted(Path("out").read_text().splitlines()) == ["0 'typed\\n'", "1 ''"]


def test_closed_standard_streams_do_no_harm(processes):
    program = script("print('lost'); open('ran', 'w').close()")
    assert processes.start("sh", "-c", f"mlenv run -n 1 {program} <&- >&-").succeeds() == ""
    assert Path("ran").exists()


def test_a_reader_that_leaves_ends_the_job(run):
    job = run("while True: print('line')", stdout=subprocess.PIPE)
    job.popen.stdout.readline()
    job.popen.stdout.close()
    assert job.wait(30) == 128 + signal.SIGPIPE


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_breakpoint_and_progress_bars_on_a_terminal(run, method):
    source = """
        import os, sys, time, tqdm
        if os.environ["RANK"] == "0":
            answer = sys.stdout.isatty(), os.get_terminal_size().columns
            breakpoint()
            for _ in tqdm.trange(2, mininterval=0):
                input()
    """
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 97, 0, 0))
    job = run(source, method=method, stdin=theirs, stdout=theirs, stderr=theirs)
    seen = bytearray()

    def has_shown(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    answer = b"(True, 97)"
    for awaited, typed in ((b"(Pdb) ", b"p answer\n"), (answer, b"c\n"), (b"0/2", b"\n")):
        eventually(lambda awaited=awaited: has_shown(awaited))
        os.write(ours, typed)
    eventually(lambda: has_shown(b"1/2"))
    os.write(ours, b"\n")
    assert job.wait() == 0
    os.close(ours), os.close(theirs)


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
