"""What is imported before the fork must not change what a script does."""

import json
import os
import re
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS, ranks_of
from support import PYTHON, ROOT, free_port, script

from mlenv.launch.processes.import_variables import changes_in_script

SETS_VARIABLES = PROGRAMS / "sets_variables.py"
IS_PRELOADED = "'libtorch' in open('/proc/self/maps').read()"


@pytest.fixture
def torchrun(processes):
    """Runs a script on one rank, in a directory of its own, and returns that."""

    def start(*command):
        Path("control").mkdir()
        flags = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
        launcher = (PYTHON, "-m", "torch.distributed.run", *flags)
        variables = {"OMP_NUM_THREADS": 1}  # as for several ranks
        processes.start(*launcher, *command, cwd="control", variables=variables).succeeds()
        return Path("control")

    return start


def facts(directory, rank=0):
    return json.loads(Path(directory, f"facts-{rank}").read_text())


def visits(place):
    return [Path(f"{place}-{rank}").read_text().count("\n") for rank in (0, 1)]


@pytest.mark.life
def test_variables_set_above_the_import_of_torch_take_effect(run, torchrun):
    settings = ("OMP_NUM_THREADS=2", "TORCH_LOGS=dynamo", "TRITON_INTERPRET=1")
    words = [f"above:{each}" for each in (*settings, "TORCH_DISTRIBUTED_DEBUG=DETAIL")]
    expected = facts(torchrun(SETS_VARIABLES, *words))
    assert (expected["log level"], expected["debug level"]) == (20, "DETAIL")
    assert expected.get("triton") != "JITFunction"
    job = run(SETS_VARIABLES, "-n1", arguments=words, variables={"OMP_NUM_THREADS": 1})
    assert "mlenv" not in job.succeeds().replace(str(ROOT), "")
    assert facts(".") == expected and Path("below-0").read_text() == "was here\n"


@pytest.mark.life
def test_the_compilers_variables_take_effect_below_it_and_nothing_runs_twice(run, torchrun):
    words = ["below:TORCHINDUCTOR_MAX_AUTOTUNE=1", "below:TORCH_COMPILE_DISABLE=1"]
    words += ["below:OMP_NUM_THREADS=2", "above:CUDA_VISIBLE_DEVICES=-1", "above:TORCH_HOME=."]
    expected = facts(torchrun(SETS_VARIABLES, *words))
    assert expected["compiler"][0] and expected["compiler"][1] and not expected["is compiled"]
    assert run(SETS_VARIABLES, arguments=words).succeeds() == ""
    assert facts(".", 0) == facts(".", 1) == expected
    assert visits("above") == visits("below") == [1, 1] and Path("preloaded").exists()


def test_a_script_that_sets_nothing_is_forked_and_can_compile(run):
    assert run(SETS_VARIABLES).succeeds() == ""
    assert facts(".")["is compiled"] and visits("above") == [1, 1] and Path("preloaded").exists()


@pytest.mark.life
def test_a_script_that_leaves_the_import_to_init_runs_once(run):
    source = f"""
        import os, sys
        from mlenv import env
        os.mkdir(os.environ["RANK"])
        assert "torch" not in sys.modules and {IS_PRELOADED}
        with env.init():
            print(env.all_reduce(1, "sum"))
    """
    assert run(script(source)).succeeds() == "2\n" * 2


@pytest.mark.life
def test_the_exit_empties_preloaded_modules_in_pythons_order(run, processes):
    """A destructor in one module counts on those that it has imported, as the compiler's do."""
    expected = processes.start(PYTHON, PROGRAMS / "shows_teardown.py").succeeds().split()
    assert expected.index("torch._dynamo") < expected.index("torch.storage")
    job = run("shows_teardown.py", "-n1", "--max-restarts=1")  # which preloads the compiler too
    assert job.succeeds().split() == expected


def test_a_variable_in_the_scripts_own_text_is_seen_before_it_runs(run):
    source = """
        import os
        os.mkdir(os.environ["RANK"])
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
        import torch
        print(torch.distributed.get_debug_level().name)
    """
    assert run(script(source), "-n1").succeeds() == "INFO\n"


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        ("os.environ['TORCH_LOGS'] = f()\nimport torch", [("TORCH_LOGS", True)]),
        ("from torch import nn\nenviron['TRITON_INTERPRET'] = '1'", [("TRITON_INTERPRET", False)]),
        ("def f(): os.environ.setdefault('MKL_NUM_THREADS', '1')", [("MKL_NUM_THREADS", True)]),
        ("os.environ.update({'OMP_NUM_THREADS': '2', **f()})", [("OMP_NUM_THREADS", True)]),
        ("os.environ.update(TORCH_LOGS='all')", [("TORCH_LOGS", True)]),
        ("os.putenv('OMP_NUM_THREADS', '2')", [("OMP_NUM_THREADS", True)]),
        ("os.environ['OMP_NUM_THREADS'] = '1'", []),
        ("os.environ.setdefault('OMP_NUM_THREADS', '2')", []),
        ("print(os.environ['TORCH_LOGS']); other['TORCH_LOGS'] = '1'", []),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['TORCH_NCCL_DEBUG'] = '1'", []),
        ("os.environ['TORCH_LOGS'] = (", []),
    ],
)
def test_what_is_seen_in_a_scripts_text(source, changes):
    assert changes_in_script(script(source), {"OMP_NUM_THREADS": "1"}) == changes


def test_an_import_hook_that_must_come_before_torch_gets_a_fresh_interpreter(run):
    source = """
        import sys
        from importlib.machinery import PathFinder

        class Hook:
            def find_spec(self, name, *_):
                return PathFinder.find_spec(name) if name == "torch" else None

        sys.meta_path.insert(0, Hook())
        import torch
        print(torch.ones(2).sum().item())
    """
    assert run(script(source), "-n1").succeeds() == "2.0\n"


def test_dotenv_may_give_each_rank_a_value_of_its_own(run):
    Path(".env").write_text("MKL_NUM_THREADS=1${RANK}")
    assert run(script(f"print({IS_PRELOADED})")).succeeds() == "False\n" * 2


def test_dotenv_may_add_to_the_path(run):
    os.environ.pop("PYTHONPATH", None)
    Path(".env").write_text("PYTHONPATH=library")
    Path("library").mkdir()
    script("print('mine')", "library/mine.py")
    os.environ["MLENV_DOTENV"] = ".env"
    assert run(script("import mine"), "-n1", method="fork").succeeds() == "mine\n"


@pytest.fixture
def device_plugin():
    """Like Gaudi's, it picks its card and sets a variable while torch is imported."""
    pytest.importorskip("torch", minversion="2.5")
    Path("site/cards-1.dist-info").mkdir(parents=True)
    Path("site/cards-1.dist-info/METADATA").write_text("Name: cards\nVersion: 1\n")
    Path("site/cards-1.dist-info/entry_points.txt").write_text("[torch.backends]\ncards=cards:load")
    source = "import os\ndef load(): os.environ['CARD'] = os.getenv('LOCAL_RANK', 'none')"
    script(source, "site/cards.py")
    folders = (os.path.abspath("site"), os.getenv("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def test_a_device_plugin_is_loaded_in_each_rank(run, device_plugin):
    source = "import os, torch; print(os.environ['RANK'], os.environ['CARD'])"
    output = run(script(source), variables=device_plugin).succeeds()
    assert sorted(output.splitlines()) == ["0 0", "1 1"]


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


@pytest.mark.parametrize("rank", ["os.getenv('RANK')", "mlenv.get_rank()"])
def test_ranks_are_not_forked_from_a_module_that_has_read_the_rank(run, rank):
    script(f"import mlenv, os\nRANK = {rank}", "heavy.py")
    output = run(script("import heavy; print(heavy.RANK)"), "--preload=heavy").succeeds()
    *ranks, notice = sorted(output.splitlines())
    assert ranks == ["0", "1"] and re.search("reads RANK on import.*fresh interpreter", notice)


def test_a_variable_reaches_the_preloaded_module_that_reads_it(run):
    script("import os\nHOME = os.getenv('HEAVY_HOME')", "heavy.py")
    source = "import os; os.environ['HEAVY_HOME'] = 'here'; import heavy; print(heavy.HOME)"
    assert run(script(source), "-n1", "--preload=heavy").succeeds() == "here\n"


def test_a_module_that_cannot_be_preloaded_starts_no_rank(run):
    output = run(script("print(1)"), "-n1", "--preload=absent").fails()
    assert re.match("mlenv run: .*--preload absent failed: ModuleNotFoundError", output)
    assert output.count("\n") == 1


def test_ranks_are_not_forked_once_an_import_has_started_cuda(run):
    script("import torch\ntorch.cuda.is_initialized = lambda: True", "eager.py")
    output = run(script(f"print({IS_PRELOADED})"), "-n1", "--preload=eager").succeeds()
    assert "False\n" in output and "each rank is a fresh interpreter" in output


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_ps_shows_the_script(run, processes, method):
    program = script("import os, time; print('pid', os.getpid()); time.sleep(600)")
    (pid,) = ranks_of(run(program, "-n1", method=method, arguments=("--lr", "0.1")), 1)
    shown = processes.start("ps", "-ww", "-o", "args=", pid).succeeds().split()
    assert os.path.samefile(shown[0], PYTHON) and shown[1:] == [program, "--lr", "0.1"]


OUTLIVED_GROUP = """
    import gc, weakref, torch, torch.distributed as dist
    {early_import}
    dist.init_process_group("gloo")
    group = weakref.ref(dist.group.WORLD)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    del model
    gc.collect()
    rank = dist.get_rank()
    dist.destroy_process_group()
    open(f"facts-{{rank}}", "w").write(str(int(group() is not None)))
"""


@pytest.mark.life
@pytest.mark.parametrize("early_import", ["", "import torch._dynamo"])
def test_a_destroyed_group_lives_as_long_as_under_torchrun(run, torchrun, early_import):
    """If it goes with a DDP model instead, gloo's destructor can hang a rank that has finished."""
    program = Path(script(OUTLIVED_GROUP.format(early_import=early_import))).absolute()
    run(program, "-n2").succeeds()
    assert facts(".") == facts(torchrun(program))
