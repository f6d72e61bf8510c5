"""References in `.env`, and the export of its keys by `init()`, `spawn()` and `mlenv run`."""

import os
import socket
from pathlib import Path

import pytest
from support import PYTHON, captured, free_port, script

from mlenv import ConfigError, env

pytestmark = pytest.mark.filterwarnings("error")

FOR_OTHER_TOOLS = (
    "source other.sh\nOUT=${ABSENT}/runs\nWHEN=$(date)\nset MISSED=1\nBROKEN: 1\nZERO=a\0b\n"
    f"LONG={'x' * 200_000}\n"
)
UNTRUSTED = {"OUT", "WHEN", "MISSED", "BROKEN", "ZERO", "LONG"}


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
        ("X=$ROOT/ckpt", r"Write \$\{ROOT\}"),
        ('X="a $ROOT"', r"Write \$\{ROOT\}"),
        ("X=$SCRATCH/ckpt", r"Write \$\{SCRATCH\}"),
        ("X=${SCRATCH:-$ROOT}", r"Write \$\{ROOT\}"),
        *((f"X={text}", r"\$\{NAME:-text\}") for text in ("${BASE-0.01}", "${A:-${ROOT}}")),
        *((f"X={text}", "only a shell") for text in ("${A:?msg}", "${ROOT:+a}", "run-$(date +%F)")),
        *((line, "only a shell") for line in ("set X=0.5", "export A=1 X=0.5", "A=1 X=0.5")),
        ("export X=1 LR=0.5", "runs into another key"),
    ],
)
def test_a_value_that_cannot_be_trusted_is_an_error_for_its_reader_alone(line, words):
    write(f"BAD=${{ABSENT}}\n{line}\nGOOD=1")
    os.environ["ROOT"] = "/root"
    variable = env.declare("X", str, default="the default")
    with env.init():
        with pytest.raises(ConfigError, match=rf"X=.* \(from .env:2\) .*{words}"):
            variable.get()
        assert (os.environ.get("X"), os.environ["GOOD"]) == (None, "1")
    os.environ["X"] = "set"
    assert variable.get() == "set"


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
    write("CACHE=/cache/${LOCAL_RANK}")
    program = script("import os, mlenv; mlenv.init(); print(os.environ['CACHE'])")
    assert [rank.succeeds() for rank in processes.ranks(program, 2)] == ["/cache/0\n", "/cache/1\n"]


def test_init_exports_every_key_that_is_unset_until_shutdown():
    write(f"HF_HOME=/hf\nMASTER_PORT=1234\nSET=new\nCUDA_VISIBLE_DEVICES=2\n{FOR_OTHER_TOOLS}")
    os.environ["SET"] = "old"
    before = dict(os.environ)
    with env.init():
        added = dict(os.environ.items() - before.items())
        assert (added.pop("HF_HOME"), added.pop("MASTER_PORT")) == ("/hf", "1234")
        assert added.keys() <= {"MLENV_EXPORTED"}
    assert dict(os.environ) == before


def test_init_exports_no_variable_of_a_launcher():
    write("SLURM_PROCID=3\nSLURM_STEP_NUM_TASKS=4\nNODE_RANK=1\nMLENV_DOTENV=other")
    before = dict(os.environ)
    with env.init():
        assert (dict(os.environ), env.get_local_rank_optional()) == (before, None)


def test_a_named_file_beats_what_was_exported_from_the_found_one(run):
    write("LR=1\nSET=1")
    Path("other").write_text("LR=2\nSET=2")
    os.environ["SET"] = "0"
    program = script("""
        import os, mlenv
        mlenv.load_dotenv("other")
        print(os.environ["LR"], os.environ["SET"])
    """)
    assert run("-n1", "--no-python", PYTHON, program).succeeds() == "2 0\n"
    with env.init():
        env.load_dotenv("other")
        assert (os.environ["LR"], os.environ["SET"]) == ("2", "0")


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


def test_mlenv_run_exports_to_a_program_that_knows_nothing_of_mlenv(run):
    write(
        "CUDA_VISIBLE_DEVICES=2,3\nWANDB_MODE=offline\nSET=new\nSCRATCH=/data/r${RANK}\n"
        "BELOW=${SCRATCH}/x\nRANK=0\nINIT_METHOD=file:///no\nNCCL_SOCKET_IFNAME=lo\n"
        + FOR_OTHER_TOOLS
    )
    del os.environ["CUDA_VISIBLE_DEVICES"]
    shown = "$RANK $CUDA_VISIBLE_DEVICES $WANDB_MODE $SET $BELOW $NCCL_SOCKET_IFNAME"
    shown += " $INIT_METHOD_STD $INIT_METHOD" + "".join(f" ${key}" for key in UNTRUSTED)
    job = run("-n2", "--no-python", "sh", "-c", f"echo {shown}", SET="old", INIT_METHOD_STD=0.006)
    assert sorted(job.succeeds().splitlines()) == [
        f"{rank} 2,3 offline old /data/r{rank}/x lo 0.006" for rank in (0, 1)
    ]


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
    write(f"HF_HOME=/hf\nSCRATCH=/data/r${{RANK}}\n{FOR_OTHER_TOOLS}")
    os.environ["INIT_METHOD_STD"] = "0.006"
    names = ("HF_HOME", "SCRATCH", "INIT_METHOD_STD")
    expected = [["/hf", f"/data/r{rank}", "0.006"] for rank in (0, 1)]

    def read():
        return [os.environ[name] for name in names]

    assert env.spawn(read, 2) == expected and "HF_HOME" not in os.environ
    env.load_dotenv()  # which exports the caller's own SCRATCH
    assert env.spawn(read, 2) == expected


def test_a_job_on_several_nodes_gets_no_loopback_interface(run):
    write("NCCL_SOCKET_IFNAME=lo\nWHERE=${NODE_RANK}")
    flags = ("-n1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    show = ("--no-python", "sh", "-c", "echo $WHERE $NCCL_SOCKET_IFNAME")
    jobs = [run(*flags, f"--node-rank={node}", *show) for node in (0, 1)]
    assert [job.succeeds() for job in jobs] == ["0\n", "1\n"]


def test_show_lists_the_keys_without_their_values():
    write("HF_TOKEN=hunter2\nOUT=${ABSENT}/hunter2\nSET=hunter2\nhunter2 pasted\naHunter2==")
    os.environ["SET"] = "other"
    text = env.explain()
    rows = [" ".join(line.split()) for line in text.partition("\nkey ")[2].splitlines()[1:]]
    assert rows[0] == "HF_TOKEN .env:1"
    assert rows[1].startswith("OUT .env:2 not exported: it refers to ${ABSENT}")
    assert rows[2:] == ["SET .env:3 the environment has another value"]
    assert "hunter2" not in text.lower()


def test_shutdown_takes_back_an_export_that_a_block_has_covered_for_a_while():
    Path(".env").write_text("STEPS=5")
    steps = env.declare("STEPS", int)
    with env.init():
        with steps.scoped(1):
            assert os.environ["STEPS"] == "1"
        assert os.environ["STEPS"] == "5"
    assert "STEPS" not in os.environ
