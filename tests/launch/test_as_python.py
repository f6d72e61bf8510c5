"""One table of scripts. Each leaves the same files, output and status as under `python`."""

import gzip
import json
import os
import re
import zipfile
from pathlib import Path

import pytest
from launch.helpers import METHODS, PROGRAMS
from support import PYTHON, eventually, is_running, script

ENDS = PROGRAMS / "ends"
# The command line, its status, and how many files it leaves.
SCRIPTS = {
    "held": ([ENDS / "held.py"], 0, 2),
    "database": ([ENDS / "database.py"], 0, 1),
    "hooked": ([ENDS / "hooked.py"], 0, 1),
    "open files": ([ENDS / "open_files.py"], 7, 3),
    "last steps": ([ENDS / "last_steps.py"], 0, 2),
    "pending task": ([ENDS / "pending_task.py"], 0, 0),
    "full disk": ([ENDS / "full_disk.py"], 120, 0),
    "hook that exits": ([ENDS / "excepthook.py", "sys.exit(9)"], 9, 0),
    "hook that forgives": ([ENDS / "excepthook.py", "sys.exit(0)"], 0, 0),
    "hook that leaves at once": ([ENDS / "excepthook.py", "os._exit(9)"], 9, 0),
    "module": (["-m", "package", "word"], 0, 1),
    "module that raises": (["-m", "raises"], 1, 0),
    "absent module": (["-m", "absent"], 1, 0),
    "directory": ([ENDS / "package", "word"], 0, 1),
}


def contents(path):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return archive.read("name")
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rank_ends_as_python_does(processes, name):
    words, status, count = SCRIPTS[name]
    path = os.pathsep.join(filter(None, (str(ENDS), os.getenv("PYTHONPATH"))))

    def result(keep, *launcher):
        Path("here").mkdir()
        # `cat` ends only when the script's children have.
        line = ("sh", "-c", '{ "$@"; echo $? > ../status; } | cat', "sh", *launcher, *words)
        job = processes.start(*line, cwd="here", variables={"PYTHONPATH": path})
        verdict = rf"(?s)mlenv run: [^\n]*rank 0 (exited with status {status}|raised)\b.*"
        output = re.sub(verdict if status else "^$", "", job.succeeds())
        files = {file.name: contents(file) for file in Path("here").rename(keep).iterdir()}
        return int(Path("status").read_text()), files, output

    expected = result("python", PYTHON, "-u")
    assert expected[0] == status and len(list(filter(None, expected[1].values()))) == count
    for method in METHODS:
        assert result(method, "mlenv", "run", "-n1", "--start-method", method) == expected, method


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_a_rank_does_not_leave_through_the_frames_that_forked_it(run, method):
    """Or a `finally` of the supervisor's would run in each rank."""
    source = "import traceback; print(*(frame.filename for frame in traceback.extract_stack()))"
    stack = run(script(source), "-n1", method=method).succeeds().split()
    files = [Path(file).name for file in stack]
    assert "rank.py" in files and "supervisor.py" not in files
    assert files.count("zygote.py") == (1 if method == "fork" else 0)  # the launcher's one call


def test_a_hook_that_fails_shows_both_errors(run):
    job = run(ENDS / "excepthook.py", "-n1", method="fork", arguments=["1 / 0"])
    parts = r"(?s)Error in sys.excepthook:.*ZeroDivisionError.*Original exception was:.*KeyError"
    assert job.wait() == 1 and re.match(parts, job.output) and "mlenv/launch" not in job.output


def test_a_busy_native_thread_gets_the_gil_before_the_exit(run):
    assert run("native_thread.py", "-n1").succeeds() == ""
    assert Path("finished").exists()


@pytest.mark.parametrize("method", METHODS)
def test_a_failed_job_keeps_what_c_printed_and_leaves_no_shared_memory(run, method):
    output = run("leftovers.py", method=method).fails()
    memories = [Path("/dev/shm", name) for name in re.findall(r"(?m)^memory (\S+)", output)]
    left = [memory for memory in memories if memory.exists()]
    for memory in left:
        memory.unlink()
    assert (len(memories), left, output.count("from C\n")) == (2, [], 2)


def test_record_writes_the_error_file_that_it_does_under_torchrun(run):
    assert run("recorded.py", "-n1").wait() == 1
    message = json.loads(Path("copy.json").read_text())["message"]
    assert message["message"] == "KeyError: 'missing'" and "py_callstack" in message["extraInfo"]


def test_children_end_with_a_failed_job_and_outlive_a_good_one(run):
    try:
        for status in (0, 5):
            job = run("leaves_a_child.py", arguments=[status])
            assert job.wait() == status
        eventually(lambda: not is_running(Path("pid5").read_text()), 10)
        assert is_running(Path("pid0").read_text())
    finally:
        Path("stop").touch()


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.parametrize("mishap", ["cleaned", "full"])
def test_the_status_does_not_depend_on_tmpdir(run, tmp_path, mishap, status):
    (tmp_path / "temp").mkdir()
    options = {"arguments": (mishap, status), "variables": {"TMPDIR": tmp_path / "temp"}}
    job = run("spoils_tmpdir.py", "-n1", **options)
    assert job.wait() == status and "Traceback" not in job.output


def test_dotenv_replaces_the_default_number_of_threads(processes):
    Path(".env").write_text("OMP_NUM_THREADS=3")
    command = ("mlenv", "run", "-n2", "--no-python", "printenv", "OMP_NUM_THREADS")
    assert processes.start(*command).succeeds() == "3\n3\n"
    assert processes.start(*command, variables={"OMP_NUM_THREADS": 5}).succeeds() == "5\n5\n"
