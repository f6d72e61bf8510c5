"""With `--preload`, a script runs as if the preloaded imports were its first lines."""

import os
import re
from pathlib import Path

import pytest
from support import PYTHON, ROOT, script

IS_FORKED = "b'-u' not in open('/proc/self/cmdline', 'rb').read().split(bytes(1))"
TORCHS_FOLDER = re.compile(r"(?<=/)tmp\w{8}(?=')")  # torch 2.7 adds a random one to `sys.path`


@pytest.mark.life
@pytest.mark.parametrize("flag", ["--preload=torch", "--start-method=forkserver"])
def test_the_imports_come_first_and_nothing_runs_twice(run, processes, flag):
    source = """
        import os, sys
        print("ran", file=open("visits", "a"))
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
        is_early = "torch._dynamo" in sys.modules
        import statistics, torch
        print(is_early, torch.distributed.get_debug_level().name, statistics.WHOSE)
        print(sys.path, sys.stdout.write_through, sorted(os.environ.keys() & {"RANK", "NOTHING"}))
    """
    script("WHOSE = 'mine'\nmean = median = None", "statistics.py")
    output = run(script(source), "-n1", flag).succeeds()
    assert output.startswith("True OFF mine\n") and Path("visits").read_text() == "ran\n"
    program = script(f"if True:\n        import torch._dynamo{source}")
    plain = processes.start(PYTHON, "-u", program, variables={"RANK": 0}).succeeds()
    assert TORCHS_FOLDER.sub("", output) == TORCHS_FOLDER.sub("", plain)


def test_a_preloaded_modules_change_to_the_path_stays(run):
    Path("libs").mkdir()
    script("WHOSE = 'pinned'", "libs/mine.py")
    script("WHOSE = 'other'", "mine.py")
    script("import sys; sys.path.insert(0, 'libs')", "paths.py")
    output = run(script("import paths, mine; print(mine.WHOSE)"), "--preload=paths").succeeds()
    assert output == "pinned\n" * 2


@pytest.mark.parametrize(
    ("change", "check", "what"),
    [
        ("os.chdir('data')", "os.getcwd().endswith('data')", "the working directory"),
        ("sys.argv.append('--quiet')", "sys.argv[1:] == ['--quiet']", "sys.argv"),
        ("sys.stderr = sys.stdout", "sys.stderr is sys.stdout", "a standard stream"),
        ("signal.signal(15, print)", "signal.getsignal(15) is print", "a signal handler"),
    ],
)
def test_ranks_are_not_forked_if_that_would_undo_an_import(run, change, check, what):
    Path("data").mkdir()
    script(f"import os, signal, sys; {change}", "eager.py")
    program = script(f"import eager, os, signal, sys; print({check})")
    output = run(program, "-n1", "--preload=eager").succeeds()
    assert "True\n" in output and f"eager changes {what} on import, so each rank" in output


@pytest.mark.life
def test_a_script_that_leaves_the_import_to_init_is_forked(run):
    source = f"""
        from mlenv import env
        with env.init():
            print(env.all_reduce(1, "sum"), {IS_FORKED})
    """
    assert run(script(source), "--preload=torch").succeeds() == "2 True\n" * 2


def test_ranks_with_values_of_their_own_for_torchs_import_are_not_forked(run):
    Path(".env").write_text("MKL_NUM_THREADS=1${RANK}")
    output = run(script(f"print({IS_FORKED})"), "--preload=torch").succeeds()
    assert output.count("False\n") == 2 and "torch may read MKL_NUM_THREADS" in output


@pytest.mark.parametrize("method", [None, "fork"])
def test_the_rank_gets_the_path_that_python_would(run, method):
    Path("library").mkdir()
    script("print('mine')", "library/mine.py")
    Path(".env").write_text("PYTHONPATH=library")
    os.environ.pop("PYTHONPATH", None)
    assert (
        run(script("import mine"), "-n1", "--env-file=.env", method=method).succeeds() == "mine\n"
    )


@pytest.fixture
def device_plugin():
    """Like Gaudi's, it picks its card and sets a variable while torch is imported."""
    pytest.importorskip("torch", minversion="2.5")
    Path("site/cards-1.dist-info").mkdir(parents=True)
    Path("site/cards-1.dist-info/METADATA").write_text("Name: cards\nVersion: 1\n")
    Path("site/cards-1.dist-info/entry_points.txt").write_text("[torch.backends]\ncards=cards:load")
    source = """
        import os, types, torch

        def load():
            os.environ["CARD"] = os.getenv("LOCAL_RANK", "none")
            torch.card = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 3)
    """
    script(source, "site/cards.py")
    folders = (os.path.abspath("site"), os.getenv("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def test_a_device_plugin_is_loaded_in_each_rank(run, device_plugin):
    source = "import os, torch; print(os.environ['RANK'], os.environ['CARD'])"
    output = run(script(source), "--preload=torch", variables=device_plugin).succeeds()
    *ranks, notice = sorted(output.splitlines())
    assert ranks == ["0 0", "1 1"] and "torch has a device plugin" in notice


def test_its_name_gives_the_number_of_ranks(run, device_plugin):
    program = script("import os; print(os.environ['WORLD_SIZE'])")
    assert run(program, "-ncard", variables=device_plugin).succeeds() == "3\n" * 3
    job = run(program, "-ncard")
    assert job.wait() == 2 and "'card' is not a whole number" in job.output


def test_so_it_is_for_spawn(processes, device_plugin):
    source = "import os, mlenv; print(mlenv.spawn(lambda: os.environ['CARD'], 2))"
    assert processes.python(source, **device_plugin).succeeds() == "['0', '1']\n"


@pytest.mark.life
def test_a_preloaded_module_runs_once_and_its_variables_stay(run):
    source = """
        import os, torch
        print(file=open("imports", "a"))
        os.environ["HEAVY"] = os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
    """
    script(source, "heavy.py")
    step = (ROOT / "benchmarks/speed/train_step.py").read_text()
    report = "import heavy, os; print(os.environ['HEAVY'], torch._inductor.config.max_autotune)"
    # Python 3.12 and later would warn if we forked a process that has threads.
    variables = {"PYTHONWARNINGS": "always:This process"}
    job = run(script(f"{step}\n{report}"), "--preload", "heavy", variables=variables)
    assert job.succeeds() == "1 True\n" * 2 and Path("imports").read_text() == "\n"


@pytest.mark.parametrize("rank", ["int(os.getenv('RANK', 0))", "mlenv.get_rank()"])
def test_ranks_are_not_forked_from_a_module_that_has_read_the_rank(run, rank):
    script(f"import mlenv, os\nRANK = {rank}", "heavy.py")
    output = run(script("import heavy; print(heavy.RANK)"), "--preload=heavy").succeeds()
    *ranks, notice = sorted(output.splitlines())
    assert ranks == ["0", "1"] and re.search(
        "heavy reads .*RANK on import.*fresh interpreter", notice
    )


def test_a_module_that_cannot_be_preloaded_starts_no_rank(run):
    output = run(script("print(1)"), "-n1", "--preload=absent").fails()
    assert re.match("mlenv run: .*--preload absent failed: ModuleNotFoundError", output)
    assert output.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("import torch; torch.cuda.is_initialized = lambda: True", "the GPU"),
        ("import threading; threading.Thread(target=threading.Event().wait).start()", "a thread"),
    ],
)
def test_ranks_are_not_forked_once_an_import_has_started_something(run, source, what):
    script(source, "eager.py")
    output = run(script(f"print({IS_FORKED})"), "-n1", "--preload=eager").succeeds()
    assert "False\n" in output and f"started {what}, so each rank is a fresh interpreter" in output


OUTLIVED_GROUP = """
    import gc, weakref, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    group = weakref.ref(dist.group.WORLD)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    dist.destroy_process_group()
    del model
    gc.collect()
    assert group() is not None
"""


@pytest.mark.life
def test_a_destroyed_group_does_not_go_with_its_ddp_model(processes):
    """If it did, gloo's destructor would hang most ranks that have finished."""
    processes.start("mlenv", "run", "-n2", "--preload=torch", script(OUTLIVED_GROUP)).succeeds()
