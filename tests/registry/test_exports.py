"""References in `.env`, and the export of its keys by `init()`, `spawn()` and `mlenv run`."""

import os
import socket
from pathlib import Path

import dotenv
import pytest
from support import PYTHON, WARM_PYTHON, captured, free_port, script

from mlenv import ConfigError, env
from mlenv.registry.state import state

pytestmark = pytest.mark.filterwarnings("error")

FOR_OTHER_TOOLS = (
    "source other.sh\nOUT=${ABSENT}/runs\nWHEN=$(date)\nset MISSED=1\nBROKEN: 1\nZERO=a\0b\n"
    f"LONG={'x' * 200_000}\nDATASET=toy\n"
)
OTHER_TOOLS_KEYS = {"DATASET", "OUT", "WHEN", "MISSED", "BROKEN", "ZERO", "LONG"}


def write(text):
    Path(".env").write_text(text)


@pytest.fixture
def run(processes):
    return lambda *words, **variables: processes.start("mlenv", "run", *words, variables=variables)


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("X=${ROOT}/ckpt", "/root/ckpt"),
        ("X=${ABSENT:-a}${EMPTY:-b}${ROOT:-c}${ABSENT:-}${EMPTY}", "ab/root"),
        ("X=/bin:${X}", "/bin:"),
        ("X=a$b9", "a$b9"),
        ("X=$ROOT/ckpt", "/root/ckpt"),
        ('A=a\nX="$A $ROOT r$RANK"', "a /root r0"),
        ("X=${SCRATCH:-$ROOT}", "/root"),
        ("X=ab${cd", "ab${cd"),
        ("X='$ROOT $(date)'", "$ROOT $(date)"),
        ("X=runs/${now:%H}", "runs/${now:%H}"),
        ("X=lr=3 WD=4", "lr=3 WD=4"),
        ('X="a B=1\nc"', "a B=1\nc"),
        (r"X=D:\runs\new", r"D:\runs\new"),
        ("set X=1\nX=2", "2"),
        ("X=2\nARGS=a=1 X=3", "2"),
        ("X=${RANK}/${WORLD_SIZE}/${LOCAL_RANK:--1}", "0/1/-1"),
        ("X=${HOSTNAME}", socket.gethostname()),
        ("HOSTNAME=db\nX=${HOSTNAME}", "login"),
    ],
)
def test_a_value_is_the_one_that_is_meant(lines, value):
    write(lines)
    os.environ.update(ROOT="/root", EMPTY="", HOSTNAME="login")
    assert env.declare("X", str).get() == value


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("X=${SCRATCH}/runs", r"\$\{SCRATCH\}, which is not set"),
        ("X=${X}/runs", "which is not set"),
        ("X=${BAD}/runs", "the key at .env:1"),
        ("X=${SCRATCH}", "which is not set"),
        ("X=$SCRATCH/ckpt", r"\$\{SCRATCH\}, which is not set"),
        *((f"X={text}", r"\$\{NAME:-text\}") for text in ("${BASE-0.01}", "${A:-${ROOT}}")),
        *((f"X={text}", "only a shell") for text in ("${A:?msg}", "${ROOT:+a}", "run-$(date +%F)")),
        *((line, "only a shell") for line in ("set X=0.5", "export A=1 X=0.5", "A=1 X=0.5")),
        ("export X=1 LR=0.5", "runs into another key"),
    ],
)
def test_a_value_that_cannot_be_trusted_is_an_error_for_its_reader_alone(line, words):
    write(f"BAD=${{ABSENT}}\n{line}\nNCCL_GOOD=1")
    os.environ["ROOT"] = "/root"
    with env.init():
        assert (os.environ.get("X"), os.environ["NCCL_GOOD"]) == (None, "1")
    variable = env.declare("X", str, default="the default")
    for read in (variable.get, env.init, lambda: (env.load_dotenv(), variable.get())):
        with pytest.raises(ConfigError, match=rf"X=.* \(from .env:2\) .*{words}"):
            read()
    os.environ["X"] = "set"
    assert variable.get() == "set"


def test_load_dotenv_gives_every_key_a_value():
    write("HF_HOME=$SCRATCH/hf\nNOTES=try LR=0.1\nWHEN=$(date)\nNOTHING=${ABSENT}")
    os.environ["SCRATCH"] = "/scratch"
    before = dict(os.environ)
    env.load_dotenv()
    assert dict(os.environ.items() - before.items()) == {
        "HF_HOME": "/scratch/hf",
        "NOTES": "try LR=0.1",
        "WHEN": "$(date)",
        "NOTHING": "",
    }


@pytest.mark.parametrize("line", ["OUT=${ABSENT}/hunter2", "OUT=$ABSENT/hunter2", "OUT=hunter2\0"])
def test_a_named_file_with_a_key_that_has_no_value_exports_nothing(line):
    write(f"FIRST=1\n{line}")
    os.environ["MLENV_DOTENV"] = ".env"
    for export in (env.load_dotenv, env.init, lambda: env.spawn(print, 1)):
        with pytest.raises(ConfigError, match=r"OUT=\*\*\* \(from .env:2\)"):
            export()
    assert "FIRST" not in os.environ


@pytest.mark.parametrize("name", ["srun-block", "openmpi4-multi-host", "torchrun-static"])
def test_a_reference_to_the_rank_is_the_getters_value(name):
    write("RANK=0\nSCRATCH=/data/r${RANK}")
    scratch = env.declare("SCRATCH", Path)
    assert scratch.get() == Path("/data/r0")
    os.environ.update(captured(name, 3))
    assert scratch.get() == Path("/data/r3")
    env.load_dotenv()
    assert os.environ["SCRATCH"] == "/data/r3"


def test_init_exports_a_key_that_waits_for_the_roll_call(processes):
    write("TRITON_CACHE_DIR=/cache/${LOCAL_RANK}\nSLOT=$LOCAL_RANK")
    program = script("""
        import os, mlenv
        slot = mlenv.declare("SLOT", int)
        mlenv.init()
        print(os.environ["TRITON_CACHE_DIR"], slot.get())
    """)
    outputs = [rank.succeeds() for rank in processes.ranks(program, 2)]
    assert outputs == ["/cache/0 0\n", "/cache/1 1\n"]


def test_init_exports_the_jobs_keys_until_shutdown():
    write(
        f"TORCH_HOME=/t\nMASTER_PORT=1234\nNCCL_SET=new\nCUDA_VISIBLE_DEVICES=2\n{FOR_OTHER_TOOLS}"
    )
    os.environ["NCCL_SET"] = "old"
    before = dict(os.environ)
    with env.init():
        added = dict(os.environ.items() - before.items())
        assert (added.pop("TORCH_HOME"), added.pop("MASTER_PORT")) == ("/t", "1234")
        assert added.keys() <= {"MLENV_EXPORTED"}
    assert dict(os.environ) == before


def test_init_exports_every_key_of_a_named_file():
    write("HF_HOME=/hf")
    os.environ["MLENV_DOTENV"] = ".env"
    with env.init():
        assert os.environ["HF_HOME"] == "/hf"
    assert "HF_HOME" not in os.environ


def test_init_exports_no_variable_of_a_launcher():
    write("SLURM_PROCID=3\nSLURM_STEP_NUM_TASKS=4\nNODE_RANK=1\nMLENV_DOTENV=other")
    before = dict(os.environ)
    with env.init():
        assert (dict(os.environ), env.get_local_rank_optional()) == (before, None)


def test_a_found_file_beats_neither_the_scripts_own_nor_the_command_line(run):
    write("DATASET=toy\nLR=0.1\nNCCL_A=found\nNCCL_B=given")
    Path("prod").write_text("DATASET=full")
    Path("other").write_text("LR=other\nNCCL_A=other\nNCCL_B=other")
    program = script("""
        import os, dotenv, mlenv
        dotenv.load_dotenv("prod")
        mlenv.load_dotenv("other")
        print(*(os.environ[key] for key in ("DATASET", "LR", "NCCL_A", "NCCL_B")))
    """)
    os.environ.update(LR="0.1", NCCL_B="given")
    assert run("-n1", "--no-python", PYTHON, program).succeeds() == "full 0.1 other given\n"
    with env.init():
        dotenv.load_dotenv("prod")
        env.load_dotenv("other")
    found = [os.environ[key] for key in ("DATASET", "LR", "NCCL_A", "NCCL_B")]
    assert found == ["full", "0.1", "other", "given"]


def test_load_dotenv_does_not_replace_a_launchers_own_variable():
    write("SLURM_PROCID=0")
    os.environ.update(captured("srun-block", 3))
    env.load_dotenv(override=True)
    assert env.get_rank() == 3


@pytest.mark.parametrize("line", ["CUDA_VISIBLE_DEVICES=${GPUS}", "set NCCL_DEBUG=INFO"])
def test_a_bad_key_of_torchs_is_an_error(line, run):
    write(f"FIRST=1\n{line}")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    for start in (env.init, env.load_dotenv, lambda: env.spawn(print, 1)):
        with pytest.raises(ConfigError, match=r"\(from .env:2\)"):
            start()
    assert "FIRST" not in os.environ
    assert "(from .env:2)" in run("-n1", "--no-python", "true").fails()


def test_mlenv_run_exports_the_jobs_keys_to_a_program_that_knows_nothing_of_mlenv(run):
    write(
        "CUDA_VISIBLE_DEVICES=2,3\nNCCL_SET=new\nSCRATCH=/data/r${RANK}\n"
        "TORCH_HOME=${SCRATCH}/x\nRANK=0\nINIT_METHOD=file:///no\nNCCL_SOCKET_IFNAME=lo\n"
        + FOR_OTHER_TOOLS
    )
    del os.environ["CUDA_VISIBLE_DEVICES"]
    shown = "$RANK $CUDA_VISIBLE_DEVICES $NCCL_SET $TORCH_HOME $NCCL_SOCKET_IFNAME $INIT_METHOD_STD"
    shown += "".join(f" ${key}" for key in ("INIT_METHOD", "SCRATCH", *OTHER_TOOLS_KEYS))
    job = run("-n2", "--no-python", "sh", "-c", f"echo {shown}", NCCL_SET="old", INIT_METHOD_STD=6)
    assert sorted(job.succeeds().splitlines()) == [
        f"{rank} 2,3 old /data/r{rank}/x lo 6" for rank in (0, 1)
    ]


def test_env_files_give_every_key_and_the_later_one_wins(run):
    write("A=found\nROOT=/found\nTORCH_HOME=${ROOT}/t\nFOUND=1")
    Path("first").write_text("A=first\nB=first\nSET=first\nROOT=/first")
    Path("second").write_text("\nB=second-$RANK\nC=${ROOT}/c")
    program = script("""
        import os, sys, mlenv
        found = mlenv.declare("FOUND", int).get(), "FOUND" in os.environ
        mlenv.load_dotenv()
        texts = [os.environ[key] for key in ("A", "B", "C", "SET", "TORCH_HOME")]
        sys.stdout.write(f"{' '.join(texts)} {mlenv.declare('B', str).source()} {found}\\n")
    """)
    files = ("--env-file", "first", "--env_file=second")
    job = run("-n2", *files, "--no-python", PYTHON, program, SET="given")
    assert sorted(job.succeeds().splitlines()) == [
        f"first second-{rank} /first/c given /first/t second:2 (1, False)" for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "--env-file names 'named', but there is no such file"),
        ("OUT=${ABSENT}/runs", "(from named:1) refers to ${ABSENT}"),
        (f"LONG={'x' * 200_000}", "(from named:1) is over 128 KiB"),
    ],
    ids=["absent", "reference", "long"],
)
def test_a_bad_env_file_starts_no_rank(run, text, words):
    if text:
        Path("named").write_text(text)
    assert words in run("-n1", "--env-file=named", "--no-python", "touch", "started").fails()
    assert not Path("started").exists()


@pytest.mark.parametrize("naming", ["mlenv run --env-file .env", "MLENV_DOTENV=.env mlenv run"])
def test_only_the_launcher_reads_a_pipe(processes, naming):
    os.mkfifo(".env")
    program = script("import mlenv; print(*(mlenv.declare(k, int, default=0).get() for k in 'AB'))")
    processes.start("sh", "-c", "echo A=1 >.env")
    job = processes.start("sh", "-c", f"{naming} -n2 --no-python {PYTHON} {program}")
    assert job.succeeds() == "1 0\n" * 2


def test_an_edit_does_not_reach_a_rank_that_starts_again(run):
    write("LR=1")
    program = script("""
        import pathlib, mlenv
        print("LR", mlenv.declare("LR", int).get())
        pathlib.Path(".env").write_text("LR=2")
        exit(mlenv.get_restart_count() == 0)
    """)
    output = run("-n1", "--max-restarts=1", "--no-python", PYTHON, program).succeeds()
    assert output.count("LR 1\n") == 2


def test_mlenv_run_finds_the_file_beside_its_script(run):
    Path("project").mkdir()
    Path("project/.env").write_text("NCCL_A=1\nLR=2")
    source = "import os, mlenv; print(os.environ['NCCL_A'], mlenv.declare('LR', int).get())"
    job = run("-n1", "--start-method=spawn", script(source, "project/train.py"))
    assert job.succeeds() == "1 2\n"


def test_mlenv_run_leaves_a_key_to_a_script_that_sets_what_it_refers_to(run):
    write("TORCH_HOME=${PROJECT_ROOT}/cache\nMASTER_PORT=0")
    program = script("""
        import os, mlenv
        os.environ["PROJECT_ROOT"] = "/project"
        mlenv.init()
        print(os.environ["TORCH_HOME"], mlenv.get_master_port() > 0)
    """)
    assert run("-n1", "--no-python", WARM_PYTHON, program).succeeds() == "/project/cache True\n"


def test_a_failed_job_is_told_what_it_had_from_a_found_file(run):
    write("NCCL_A=hunter2\nGLOO_SOCKET_IFNAME=absent9\nNCCL_SET=1\nLR=1\nTORCH_HOME=${ROOT}/t")
    assert run("-n1", "--no-python", "true").succeeds() == ""
    output = run("-n1", "--no-python", "false", NCCL_SET=1).fails()
    assert "found: NCCL_A (.env:1), GLOO_SOCKET_IFNAME (.env:2).\n" in output
    assert "TORCH_HOME (from .env:5) was left out: it refers to ${ROOT}" in output
    assert "GLOO_SOCKET_IFNAME=absent9 (from .env:2) names an interface that" in output
    assert "hunter2" not in output


def test_a_rank_names_the_line_of_an_interface_that_the_launcher_exported(run):
    write("\nGLOO_SOCKET_IFNAME=absent9")
    output = run("-n1", "--no-python", WARM_PYTHON, script("import mlenv; mlenv.init()")).fails()
    assert "ConfigError: GLOO_SOCKET_IFNAME=absent9 (from .env:2)" in output


def test_mlenv_run_exports_before_torch_is_imported_and_gpus_are_listed(run):
    write("TORCH_DISTRIBUTED_DEBUG=INFO\nCUDA_VISIBLE_DEVICES=2,3\nLR=0.5")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    program = script("""
        import os, sys, mlenv, torch.distributed as dist
        found = dist.get_debug_level().name, os.environ["CUDA_VISIBLE_DEVICES"]
        sys.stdout.write(f"{' '.join(found)} {mlenv.declare('LR', float).source()}\\n")
    """)
    lines = run("-n2", "--virtual-local-rank", program).succeeds().splitlines()
    assert sorted(line for line in lines if line.startswith("INFO")) == [
        "INFO 2 .env:3",
        "INFO 3 .env:3",
    ]


def test_spawn_exports_to_its_ranks_and_not_to_the_caller():
    write("TORCH_HOME=/data/r${RANK}\nSCRATCH=/s${RANK}")
    os.environ["INIT_METHOD_STD"] = "0.006"

    def read():
        return [os.environ.get(name) for name in ("TORCH_HOME", "SCRATCH", "INIT_METHOD_STD")]

    assert env.spawn(read, 2) == [[f"/data/r{rank}", None, "0.006"] for rank in (0, 1)]
    assert "TORCH_HOME" not in os.environ
    env.load_dotenv()  # which exports the caller's own
    assert env.spawn(read, 2) == [[f"/data/r{rank}", f"/s{rank}", "0.006"] for rank in (0, 1)]


def test_the_ranks_of_spawn_read_the_file_beside_the_callers_script():
    Path("project").mkdir()
    Path("project/.env").write_text("LR=2")
    state.act_for("project/train.py")
    assert env.spawn(env.declare("LR", int).get, 1) == [2]


def test_a_job_on_several_nodes_gets_no_loopback_interface(run):
    write("NCCL_SOCKET_IFNAME=lo\nNCCL_WHERE=${NODE_RANK}")
    flags = ("-n1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    show = ("--no-python", "sh", "-c", "echo $NCCL_WHERE $NCCL_SOCKET_IFNAME")
    jobs = [run(*flags, f"--node-rank={node}", *show) for node in (0, 1)]
    assert [job.succeeds() for job in jobs] == ["0\n", "1\n"]


def test_show_says_which_keys_are_exported_and_hides_their_values():
    write(
        "HF_TOKEN=hunter2\nOUT=${ABSENT}/hunter2\nSET=hunter2\nNCCL_A=hunter2\nSLURM_PROCID=1\n"
        "hunter2 pasted\naHunter2=="
    )
    os.environ["SET"] = "other"

    def rows():
        text = env.explain()
        assert "hunter2" not in text.lower()
        return [" ".join(line.split()) for line in text.partition("\nkey ")[2].splitlines()[1:]]

    token, out, *others = rows()
    assert token == "HF_TOKEN .env:1 no to export it, use --env-file, MLENV_DOTENV or load_dotenv()"
    assert out.startswith("OUT .env:2 no it refers to ${ABSENT}")
    assert others[:2] == ["SET .env:3 no the environment has another value", "NCCL_A .env:4 yes"]
    env.reset()
    os.environ["MLENV_DOTENV"] = ".env"
    assert rows()[0] == "HF_TOKEN .env:1 yes"
    assert rows()[4] == "SLURM_PROCID .env:5 no the launcher decides it"


def test_shutdown_takes_back_an_export_that_a_block_has_covered_for_a_while():
    Path(".env").write_text("STEPS=5")
    os.environ["MLENV_DOTENV"] = ".env"
    steps = env.declare("STEPS", int)
    with env.init():
        with steps.scoped(1):
            assert os.environ["STEPS"] == "1"
        assert os.environ["STEPS"] == "5"
    assert "STEPS" not in os.environ


@pytest.mark.parametrize(
    ("line", "is_initialized"),
    [("CUDA_VISIBLE_DEVICES=3", False), ("PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64", True)],
)
def test_a_key_that_the_driver_or_the_allocator_has_read_is_refused(
    monkeypatch, line, is_initialized
):
    """`is_available()` starts the driver, which then keeps a file open. This one stands for it."""
    import torch

    from mlenv.registry import torch_bridge

    key = line.partition("=")[0]
    os.environ.pop(key, None)
    Path(".env").write_text(line)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_initialized)
    monkeypatch.setattr(torch_bridge, "_DRIVER_FILES", [os.path.realpath(".env")])
    with open(".env"), pytest.raises(env.ConfigError, match=f"{key} .* comes too late"):
        env.load_dotenv()
    assert key not in os.environ


def test_a_port_that_the_program_writes_wins_although_the_file_has_it_too(processes):
    Path(".env").write_text("MASTER_PORT=20500")
    source = """
        import os, mlenv
        os.environ["MASTER_PORT"] = "20500"
        print(mlenv.get_master_port())
    """
    assert processes.python(source, MASTER_PORT=20400).succeeds() == "20500\n"
