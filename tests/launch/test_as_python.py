"""One table of scripts. Each leaves the same files, output and status as under `python`."""

import gzip
import json
import zipfile
from pathlib import Path

import pytest
from support import PYTHON, eventually, is_running, script

METHODS = ["forkserver", "spawn", "fork"]
HOLDER = """
    import zipfile

    def archive(name):
        opened = zipfile.ZipFile(name, "w")
        opened.writestr("name", "text")
        return opened
"""
# The source, its status, and how many files it leaves.
SCRIPTS = {
    "held by a module, a signal handler and a log handler": (
        """
        import logging, signal, holder
        holder.kept = holder.archive("module.zip")
        own = holder.archive("own.zip")
        signal.signal(signal.SIGUSR1, lambda *_: own)

        class Handler(logging.Handler): ...

        logging.root.addHandler(Handler())
        """,
        0,
        2,
    ),
    "an extension's object that a log handler keeps alive": (
        """
        import logging, sqlite3
        logging.root.addHandler(type("Handler", (logging.Handler,), {"emit": lambda *_: 0})())
        database = sqlite3.connect("database")  # closing it removes its log
        database.executescript("pragma journal_mode=wal; create table t(a)")
        """,
        0,
        1,
    ),
    "open files, a blocked thread, and a failing status": (
        """
        import gzip, os, sys, threading
        plain, packed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
        plain.write("text"), packed.write("text")
        blocked = open(os.pipe()[0], "rb")
        threading.Thread(target=blocked.read, daemon=True).start()
        sys.exit(7)
        """,
        7,
        2,
    ),
    "a child that still writes, and the order of the last steps": (
        """
        import atexit, subprocess, threading, time
        command = "gzip > child.gz; sleep 0.3; echo child"
        child = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE)
        child.stdin.write(b"line\\n" * 1000)

        class Last:
            def __del__(self):
                print("destructor", time.__name__, flush=True)

        last = Last()
        atexit.register(print, "exit handler")
        threading.Timer(0.05, print, ["thread"]).start()
        """,
        0,
        1,
    ),
    "nothing to close but C's buffer": (
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"text", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
        print("unfinished", end="")
        raise SystemExit(3)
        """,
        3,
        1,
    ),
}


def contents(path):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return archive.read("name")
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rank_ends_as_python_does(processes, name):
    source, status, count = SCRIPTS[name]
    script(HOLDER, "holder.py")
    program = script(source)

    def result(folder, *launcher):
        Path(folder).mkdir()
        # `cat` ends only when the script's children have.
        line = '{ "$@"; echo $? > ../status; } | cat'
        job = processes.start("sh", "-c", line, "sh", *launcher, program, cwd=folder)
        output = job.succeeds().replace(f"mlenv run: rank 0 exited with status {status}\n", "")
        files = {path.name: contents(path) for path in Path(folder).iterdir()}
        return int(Path("status").read_text()), files, output

    expected = result("python", PYTHON)
    assert expected[0] == status and len(list(filter(None, expected[1].values()))) == count
    for method in METHODS:
        assert result(method, "mlenv", "run", "-n1", "--start-method", method) == expected, method


def test_record_writes_the_error_file_that_it_does_under_torchrun(processes):
    program = script("""
        import atexit, os, shutil
        from torch.distributed.elastic.multiprocessing.errors import record

        atexit.register(shutil.copy, os.environ["TORCHELASTIC_ERROR_FILE"], "copy.json")
        record(lambda: {}["missing"])()
    """)
    assert processes.start("mlenv", "run", "-n", 1, program).wait() == 1
    message = json.loads(Path("copy.json").read_text())["message"]
    assert message["message"] == "KeyError: 'missing'" and "py_callstack" in message["extraInfo"]


def test_children_end_with_a_failed_job_and_outlive_a_good_one(processes):
    source = """
        import os, subprocess, sys, time
        if os.environ["RANK"] == "0":
            child = subprocess.Popen(["sh", "-c", "while [ ! -e stop ]; do sleep 0.1; done"])
            with open("pid.part", "w") as file:
                file.write(str(child.pid))
            os.rename("pid.part", "pid" + sys.argv[1])
        else:
            while not os.path.exists("pid" + sys.argv[1]):
                time.sleep(0.01)
            time.sleep(0.2)
            sys.exit(int(sys.argv[1]))
    """
    command = ("mlenv", "run", "-n2", "--start-method=fork", "--shutdown-timeout=0.3")
    try:
        assert [processes.start(*command, script(source), n).wait() for n in (0, 5)] == [0, 5]
        eventually(lambda: not is_running(Path("pid5").read_text()), 10)
        assert is_running(Path("pid0").read_text())
    finally:
        Path("stop").touch()


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.parametrize(
    "mishap",
    [
        "shutil.rmtree(folder)",
        # Whatever is written there from now on meets a full disk.
        "[os.symlink('/dev/full', f'{folder}/{n}.part') for n in ('failure-0', 'outcome')]",
    ],
    ids=["cleaned", "full"],
)
def test_the_status_does_not_depend_on_tmpdir(processes, tmp_path, mishap, status):
    (tmp_path / "temp").mkdir()
    program = script(f"""
        import glob, os, shutil, sys
        (folder,) = glob.glob(os.environ["TMPDIR"] + "/mlenv-*")
        {mishap}
        sys.exit({status})
    """)
    command = ("mlenv", "run", "-n1", "--start-method=fork", program)
    job = processes.start(*command, variables={"TMPDIR": tmp_path / "temp"})
    assert job.wait() == status and "Traceback" not in job.output


def test_dotenv_replaces_the_default_number_of_threads(processes):
    Path(".env").write_text("OMP_NUM_THREADS=3")
    command = ("mlenv", "run", "-n2", "--no-python", "printenv", "OMP_NUM_THREADS")
    assert processes.start(*command).succeeds() == "3\n3\n"
    assert processes.start(*command, variables={"OMP_NUM_THREADS": 5}).succeeds() == "5\n5\n"
