"""torchrun's flags on one node. Most ranks here are `sh` or `printenv`, which start at once."""

import os
import re
import shlex
import socket
from pathlib import Path

import pytest
from support import free_port, script

from mlenv.launch.flags import FLAGS, TORCHRUN_ONLY

SHOW = "import os, sys; print(os.environ['RANK'], os.environ['WORLD_SIZE'], *sys.argv[1:])"
BOTH = ("--no-python", "sh", "-c", "echo out$RANK; echo err$RANK >&2")


@pytest.fixture
def run(processes):
    return lambda *words, **variables: processes.start("mlenv", "run", *words, variables=variables)


def lines(job):
    return sorted(job.succeeds().splitlines())


def test_the_commands_flags_are_pinned(processes):
    for command, flags in {
        "show": "--json --import",
        "doctor": "",
        "status": "--json",
        "run": "-n --start-method --prefix -m --module --nproc-per-node --no-python --standalone "
        "--nnodes --node-rank --master-addr --master-port --rdzv-endpoint --rdzv-backend --rdzv-id "
        "--log-dir --local-ranks-filter -t --tee -r --redirects --role --shutdown-timeout "
        "--preload --rdzv-conf --local-addr --max-restarts --virtual-local-rank "
        "--log-line-prefix-template --exit-barrier-timeout --stall-warning --stall-limit "
        "--progress-limit --env-file",
    }.items():
        text = processes.start("mlenv", command, "--help").succeeds()
        listed = " ".join(re.findall(r"(?m)^  (-\S+(?: \S+)*)", text))
        found = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", listed))
        assert found - {"-h", "--help"} == set(flags.split())


def test_every_flag_of_torchrun_is_known_with_its_variable_and_short_form():
    from torch.distributed.argparse_util import check_env
    from torch.distributed.argparse_util import env as from_env
    from torch.distributed.run import get_args_parser

    ours = {flag.name: flag for flag in (*FLAGS, *TORCHRUN_ONLY)}
    theirs = [a for a in get_args_parser()._actions if a.option_strings and a.dest != "help"]
    assert len(theirs) >= 20
    for action in theirs:
        flag = ours[action.dest.replace("_", "-")]
        assert flag.has_variable == isinstance(action, from_env | check_env), flag
        assert flag.takes_value == (action.nargs != 0), flag
        assert {name for name in action.option_strings if name[1] != "-"} <= {f"-{flag.short}"}


def test_torchtitans_line(run):
    script(SHOW, "train.py")
    line = """--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint="localhost:0"
        --local-ranks-filter 1 --role rank --tee 3 -m train --job.config_file x.toml"""
    assert run(*shlex.split(line)).succeeds() == "[rank1]:1 2 --job.config_file x.toml\n"


def test_variables_stand_in_for_flags(run):
    settings = {"PET_NPROC_PER_NODE": 2, "PET_NO_PYTHON": 1, "PET_MODULE": 0, "PET_RDZV_ID": "a"}
    assert lines(run("printenv", "TORCHELASTIC_RUN_ID", **settings)) == ["a", "a"]
    assert lines(run("-n1", "--rdzv-id=b", "printenv", "TORCHELASTIC_RUN_ID", **settings)) == ["b"]
    (warning,) = lines(run("true", PET_EVENT_LOG_HANDLER="console", **settings))
    assert "ignoring PET_EVENT_LOG_HANDLER=console" in warning and "torchrun" in warning


def test_the_watchs_flags_beat_its_variables(run):
    Path(".env").write_text("MLENV_PROGRESS_LIMIT=bad")
    names = ("MLENV_STALL_WARNING", "MLENV_STALL_LIMIT", "MLENV_PROGRESS_LIMIT")
    flags = ("-n1", "--stall-limit=0", "--progress_limit", "2.5", "--no-python")
    job = run(*flags, "printenv", *names, MLENV_STALL_WARNING=7, MLENV_STALL_LIMIT=8)
    assert job.succeeds().split() == ["7", "0", "2.5"]


def test_a_bad_variable_of_the_watch_is_refused_before_anything_runs(run):
    command = ("-n1", "--no-python", "touch", "ran")
    assert re.search(r"MLENV_STALL_LIMIT.*5m", run(*command, MLENV_STALL_LIMIT="5m").fails())
    assert re.search(r"MLENV_WATCH.*is not a switch", run(*command, MLENV_WATCH="2").fails())
    Path(".env").write_text("MLENV_PROGRESS_LIMIT=soon")
    assert re.search(r"MLENV_PROGRESS_LIMIT.*\.env:1", run(*command).fails())
    assert not Path("ran").exists()


def test_counting_ranks_without_gpus(run):
    cpus = len(os.sched_getaffinity(0))
    for word in ("cpu", "auto"):
        assert lines(run("-n", word, "--no-python", "printenv", "WORLD_SIZE")) == [str(cpus)] * cpus
    assert "torch sees none" in run("-n", "gpu", "--no-python", "true").fails()


def test_the_master_flags_reach_the_ranks(run):
    port = free_port()
    command = ("--no-python", "printenv", "MASTER_ADDR", "MASTER_PORT")
    job = run("-n1", "--master-addr=localhost", "--master-port", port, *command, MASTER_PORT=1)
    assert job.succeeds() == f"localhost\n{port}\n"


def test_a_program_gets_its_words_as_they_are_and_gives_its_status(run):
    assert run("-n1", "--no-python", "echo", "$HOME; *").succeeds() == "$HOME; *\n"
    assert run("-n2", "--no-python", "sh", "-c", "exit $((RANK * 9))").wait() == 9
    assert run("-n1", script(""), "x", PYTHON_EXEC="echo").succeeds().startswith("-u /")


def test_logs_keep_what_the_console_leaves_out(run):
    for _ in range(2):
        job = run("-n2", "--log-dir=a/b", "--local-ranks-filter=1", *BOTH)
        assert lines(job) == ["err1", "out1"]
    for rank in (0, 1):
        assert Path(f"a/b/rank-{rank}.log").read_text() == f"out{rank}\nerr{rank}\n" * 2
    job = run("-n2", "--log-dir=c", "-r", "0:3,1:1", "-t", "0:2", *BOTH)
    assert lines(job) == ["[default0]:err0", "err1"]
    assert sorted(Path("c/rank-1.log").read_text().split()) == ["err1", "out1"]


def test_a_prefix_may_name_the_host_and_an_argument_the_local_rank(run):
    flags = ("-n2", "-t3", "--log-line-prefix-template=${hostname}:${rank} ", "--no-python")
    job = run(*flags, "echo", "x${local_rank}", "$$ $local_rank")
    assert lines(job) == [f"{socket.gethostname()}:{n} x{n} $$ $local_rank" for n in (0, 1)]


def test_a_virtual_local_rank_sees_one_gpu(run):
    show = ("--no-python", "sh", "-c", "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES")
    job = run("-n2", "--virtual-local-rank", *show, CUDA_VISIBLE_DEVICES="5, 3,1")
    assert lines(job) == ["0 0 5", "1 0 3"]


def test_a_hidden_ranks_failure_is_shown(run):
    program = script("import os\nassert os.environ['RANK'] == '0', 'the cause'")
    output = run("-n2", "--local-ranks-filter=0", program).fails()
    assert re.search(r"(?s)program.py\", line 2.*rank 1 raised AssertionError", output)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nnodes 4:1", "'4:1' is no range"),
        ("--max_restarts=-1", "--max-restarts: '-1' is out of range"),
        ("-n2 --virtual-local-rank", "CUDA_VISIBLE_DEVICES is ''"),
        ("--rdzv-backend etcd", "etcd: .*Use torchrun"),
        ("--numa-binding node", "node: .*Use torchrun"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-conf is_host=maybe", "'maybe' is not a switch"),
        ("--signals-to-handle SIGTERM,SIGALRM", "passes on only .*Use torchrun"),
        ("--nnodes 2 --node-rank 2", "--node-rank 2 must be below --nnodes 2"),
        ("--nnodes 2 -n1", "Pass --master-addr"),
        ("--nnodes 2 --rdzv-endpoint localhost:0", "the same port above 0"),
        ("--node-rank 1", "Add --nnodes"),
        ("--standalone --nnodes 2", "--standalone means one node"),
        ("--master-port 70000", "--master-port: '70000' is out of range"),
        ("--shutdown-timeout soon", "'soon' is not a time"),
        ("--stall-warning soon", "--stall-warning: 'soon' is not a time"),
        ("--stall-limit=-1", "--stall-limit: '-1' is not a time"),
        ("--progress-limit inf", "--progress-limit: 'inf' is not a time"),
        ("-n1 --tee 4", "'4' names no streams"),
        ("-n1 --local-ranks-filter a", "'a' is not a list"),
        ("-n1 --log-dir /dev/null/x", "cannot write /dev/null/x"),
        ("-m", "Remove one of them"),
        ("--no", "ambiguous"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_runs(run, line, words):
    output = run(*line.split(), "--no-python", "touch", "ran").fails()
    assert re.search(words, output) and "Traceback" not in output
    assert not Path("ran").exists()


def test_a_flag_without_effect_is_named(run):
    output = run("-n1", "--standalone", "--rdzv-id=7", "--preload=json", "--no-python", "true")
    assert re.search(r"--preload json needs.*\n.*--rdzv-id 7 has no effect", output.succeeds())
    assert (
        "ignoring 'colour'"
        in run("-n1", "--rdzv-conf=colour=red", "--no-python", "true").succeeds()
    )
