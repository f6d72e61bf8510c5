"""By default a rank is `python -u`, so a script does what it does under torchrun."""

import json
import os
import sys
from pathlib import Path

import pytest
from launch import differential
from launch.helpers import PROGRAMS, ranks_of
from support import PYTHON, WARM_PYTHON, eventually, is_running, script

HELPER = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'"


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.life), 1, 2, 3])
def test_a_seeded_script_leaves_what_it_does_under_torchrun(warm_python, seed):
    torchrun = (WARM_PYTHON, Path(PYTHON).with_name("torchrun"), "--standalone")
    expected = differential.result(torchrun, seed, Path("job").absolute())
    assert differential.result(differential.MLENV_RUN, seed, Path("job").absolute()) == expected


def test_input_and_work_that_were_taken_above_torch_are_not_lost(run):
    script(HELPER, "helper.py")
    Path("input").write_text("a\nb\n")
    Path("todo").write_text("first second")
    source = """
        import pathlib, sys
        files = sys.stdin.read().split()
        job, *rest = pathlib.Path("todo").read_text().split()
        pathlib.Path("todo").write_text(" ".join(rest))
        import helper, torch
        print(files, job)
    """
    with open("input") as stdin:
        assert run(script(source), "-n1", stdin=stdin).succeeds() == "['a', 'b'] first\n"
    assert Path("todo").read_text() == "second"


def test_pytest_reports_and_what_it_has_caught_is_not_the_ranks_error(processes):
    script(HELPER, "conftest.py")
    script("import torch\ndef test_it(): assert not torch", "test_it.py")
    output = processes.start("mlenv", "run", "-n1", "-m", "pytest", "test_it.py").fails()
    assert "1 failed" in output and output.endswith("rank 0 exited with status 1\n")


@pytest.mark.parametrize("flags", [(), ("--preload=torch",)], ids=["default", "preloaded"])
def test_workers_that_do_not_fork_can_use_the_scripts_classes(run, flags):
    assert run("own_classes.py", "-n1", *flags).succeeds() == "Batch(items=[1]) Batch(items=2)\n"


def test_the_script_gets_its_own_modules(run):
    Path("libs").mkdir()
    names = ("libs/numpy", "statistics", "random", "json", "selectors")
    for name in names:
        script("WHOSE = 'mine'", f"{name}.py")
    source = """
        import sys
        sys.path.insert(0, "libs")
        import json, numpy, random, selectors, statistics
        print(*(each.WHOSE for each in (json, numpy, random, selectors, statistics)))
    """
    assert run(script(source), "-n1").succeeds().split() == ["mine"] * len(names)


def test_logging_and_variables_are_set_up_in_the_scripts_order(run):
    source = """
        import logging.config, os
        os.environ["MKLDNN_VERBOSE"] = "1"
        import torch
        logging.config.dictConfig({"version": 1})
        import torch._dynamo
        print("disabled:", logging.getLogger("torch._dynamo.convert_frame").disabled)
        if torch.backends.mkldnn.is_available():
            torch.ones(2, 2).to_mkldnn().relu()
        else:
            print("no_verbose, here")
    """
    output = run(script(source), "-n1").succeeds()
    assert "disabled: False\n" in output and "_verbose," in output


@pytest.mark.parametrize("method", [None, "fork"])
def test_half_a_line_outlasts_a_kill(run, method):
    source = """
        import os
        if os.environ["RANK"] == "1":
            print("half a line", end="")
            os.kill(os.getpid(), 9)
    """
    assert run(script(source), method=method).fails().startswith("half a line")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train.py -- --r=16", ["--r=16"]),
        ("train.py -- -- a", ["--", "a"]),
        ("train.py a -- b", ["a", "--", "b"]),
        ("-- train.py -- a", ["--", "a"]),
    ],
)
def test_the_dashes_that_torchrun_removes_are_removed(processes, words, expected):
    script("import sys; print(sys.argv[1:])", "train.py")
    assert processes.start("mlenv", "run", "-n1", *words.split()).succeeds() == f"{expected}\n"


@pytest.mark.parametrize("has_session", [True, False])
@pytest.mark.parametrize("flags", [(), ("--log-dir=logs", "--prefix")], ids=["plain", "logged"])
def test_a_child_keeps_its_life_and_its_output_and_is_not_waited_for(run, flags, has_session):
    upload = "until [ -e go ]; do sleep 0.05; done; echo half; echo all >&2; touch uploaded"
    source = f"""
        import subprocess
        child = subprocess.Popen({upload!r}, shell=True, start_new_session={has_session})
        print("pid", child.pid)
    """
    job = run(script(source), "-n1", "--shutdown-timeout=600", *flags)
    try:
        (child,) = ranks_of(job, 1)
        assert job.succeeds(60).count("\n") == 1 and is_running(child)
    finally:
        Path("go").touch()
    prefix = "[rank 0] " if flags else ""
    eventually(lambda: job.output.endswith(f"{prefix}half\n{prefix}all\n"))
    eventually(Path("uploaded").exists)
    assert not flags or Path("logs/rank-0.log").read_text().endswith("half\nall\n")


def test_a_child_that_never_pauses_does_not_hold_the_launcher(run):
    source = "import subprocess; subprocess.Popen('until [ -e go ]; do echo x; done', shell=True)"
    with open(os.devnull, "w") as nowhere:
        try:
            assert run(script(source), "-n1", stdout=nowhere).succeeds(60) == ""
        finally:
            Path("go").touch()


@pytest.mark.parametrize("path", [None, "", "own"])
def test_the_hook_leaves_no_trace_and_runs_the_one_that_it_hides(processes, path):
    Path("own").mkdir()
    script("print('customized')", "own/sitecustomize.py")
    source = """
        import atexit, faulthandler, os, sys
        print(sys.path, sorted(sys.modules), repr(os.getenv("PYTHONPATH")), sys.orig_argv[1:])
        print([name for name in os.environ if name.endswith(("NOTES", "STACKS"))], sys.excepthook)
    """
    start = ("env", "-uPYTHONPATH" if path is None else f"PYTHONPATH={path}")
    expected = processes.start(*start, PYTHON, "-u", script(source)).succeeds()
    output = processes.start(*start, "mlenv", "run", "-n1", script(source)).succeeds()
    assert output == ("customized\n" if path else "") + expected  # the launcher is a Python too


def test_the_watch_imports_nothing_but_mlenv_that_torch_would_not(run, processes):
    """The script could have a module of its own by that name."""
    program = script("import faulthandler, json, sys, torch; print(json.dumps(list(sys.modules)))")
    plain = set(json.loads(processes.start(PYTHON, program).succeeds()))
    added = set(json.loads(run(program, "-n1").succeeds())) - plain
    assert {name.partition(".")[0] for name in added if not name.startswith("_")} == {"mlenv"}


def test_the_launcher_imports_no_torch(run):
    job = run(script("import os, time; print('pid', os.getpid()); time.sleep(600)"), "-n1")
    (pid,) = ranks_of(job, 1)
    assert "libtorch" not in Path(f"/proc/{job.pid}/maps").read_text()
    assert Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1] == "-u"


def test_a_program_that_cannot_start_is_named(processes):
    Path("no-shebang").write_text("echo")
    Path("no-shebang").chmod(0o755)
    output = processes.start("mlenv", "run", "-n2", "--no-python", "./no-shebang").fails()
    assert "Exec format error: './no-shebang'" in output and output.count("\n") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it is the real thing elsewhere")
def test_a_system_that_cannot_fork_runs_a_job_too(processes):
    source = f"""
        import sys
        from mlenv.cli import main
        from mlenv.launch.processes import system
        system.CAN_FORK_SAFELY = False
        sys.exit(main(["run", "-n2", {str(PROGRAMS / "joins_the_store.py")!r}]))
    """
    assert processes.python(source).succeeds().count("FACTS") == 2
