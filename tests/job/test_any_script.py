"""The watch belongs to the process: scripts that never import mlenv, and adopted groups."""

import json
import os
import re
import shlex
import time
from pathlib import Path

import pytest
import torch
from support import PYTHON, WARM_PYTHON, WARM_RUN, eventually, free_port, line_of, output_of

PLAIN = Path(__file__).with_name("programs") / "plain.py"
ASLEEP = rf"\S*{line_of(PLAIN, '# asleep')} in read_shard"
LIMITS = {"MLENV_STALL_WARNING": 3, "MLENV_STALL_LIMIT": 3, "MLENV_PROGRESS_LIMIT": 3}


@pytest.fixture
def run(processes):
    def start(*arguments, size=2, flags="", launcher=WARM_RUN, **variables):
        command = (*shlex.split(f"{launcher} -n {size} {flags}"), PLAIN, *arguments)
        return processes.start(*command, variables=variables)

    return start


def assert_blames(rank, output):
    blame = rf"rank {rank} on \S+ \(pid \d+\) holds up the job\. It is at {ASLEEP}"
    assert re.search(rf"(?m)^mlenv: [\d:]+ {blame}", output), output
    assert "so the ranks exit" in output and "cannot be" not in output, output


def test_a_healthy_script_gives_torchruns_numbers_and_nothing_else(processes, run):
    torchrun = (WARM_PYTHON, Path(PYTHON).with_name("torchrun"), "--standalone")
    command = (*torchrun, "--nproc-per-node=2", "--no-python", WARM_PYTHON, PLAIN, "train")
    expected = processes.start(*command, variables={"OMP_NUM_THREADS": 1}).succeeds()
    assert expected.endswith("with threads: 1\n")
    assert run("train", LONG=4, **LIMITS).succeeds() == expected


@pytest.mark.parametrize(
    "launcher",
    [WARM_RUN, "mlenv run", "mlenv run --preload=torch"],
    ids=["fork", "default", "preloaded"],
)
def test_a_hang_is_named_and_the_job_starts_again(run, launcher):
    job = run("one_hangs", flags="--max-restarts 1", launcher=launcher, MLENV_STALL_LIMIT=2)
    assert_blames(1, job.succeeds())
    assert "done\n" in job.output


@pytest.mark.parametrize("case", ["second_group_in_one_store", "through_a_file", "forks"])
def test_it_holds_whatever_the_script_does(run, case):
    assert_blames(2, run(case, size=3, MLENV_STALL_LIMIT=3).fails())


@pytest.mark.parametrize("way", ["wrapper", "PYTHON_EXEC"])
def test_a_python_that_a_program_starts_is_watched(run, way):
    if way == "wrapper":
        Path("wrapper.sh").write_text(f'{PYTHON} -c pass && {PYTHON} "$@"')
        job = run("one_hangs", flags="--stall-limit 2 --no-python sh wrapper.sh")
    else:
        job = run("one_hangs", flags="--stall-limit 2", PYTHON_EXEC=PYTHON)
    assert_blames(1, job.fails())


@pytest.mark.parametrize("own_path", ["", "own"])
def test_such_a_python_keeps_its_path_and_its_sitecustomize(processes, own_path):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('customized')")
    show = "import os, sys; print(os.environ.get('PYTHONPATH'), sys.path)"
    path = f"PYTHONPATH={Path(own_path).absolute()}" if own_path else "-uPYTHONPATH"

    def output(*flags):
        command = ("mlenv", "run", "-n1", *flags, "--no-python", PYTHON, "-c", show)
        return processes.start("env", path, *command).succeeds()

    assert output("--stall-limit=60") == output()


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("2.4.0a0+git1234", "TORCH_NCCL_TRACE_BUFFER_SIZE"),
        ("2.10.0", "TORCH_FR_BUFFER_SIZE"),
        ("2.11.0+cu130", None),
    ],
)
def test_a_stall_limit_turns_an_old_torchs_recorder_on(processes, version, name):
    Path("old/torch-0.dist-info").mkdir(parents=True)
    Path("old/torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    Path("old/show.py").write_text(
        "import os, torch.distributed; print(*(n for n in os.environ if 'BUFFER_' in n))"
    )
    Path("old/torch").mkdir()
    Path("old/torch/__init__.py").touch()
    Path("old/torch/distributed.py").touch()
    job = processes.start("mlenv", "run", "-n1", "--stall-limit=60", "old/show.py")
    assert job.succeeds().split() == ([name] if name else [])


def test_a_second_store_gets_the_first_ones_port(run):
    assert_blames(1, run("second_group", free_port(), MLENV_STALL_LIMIT=3).fails())


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot copy a store's client")
def test_ranks_find_each_other_while_the_script_waits_in_the_store(run):
    assert_blames(2, run("hangs_before_a_group", size=3, MLENV_STALL_LIMIT=4).fails())


def test_a_script_without_a_group_does_not_notice(run):
    assert run("has_no_group", LONG=4, **LIMITS).succeeds() == "done\n"


def test_python_does_not_warn_of_a_fork_beside_our_thread(processes):
    Path("forking.py").write_text("import os, torch\nif os.fork(): os.wait()\n")
    variables = {"PYTHONWARNINGS": "always:This process", "OMP_NUM_THREADS": 1}
    assert (
        processes.start("mlenv", "run", "-n1", "forking.py", variables=variables).succeeds() == ""
    )


def test_a_crash_is_left_to_the_launcher(run):
    output = run("crashes", **LIMITS).fails()
    assert "no such shard" in output and "mlenv:" not in output and "up the job" not in output


def test_the_watch_can_be_turned_off(run):
    assert run("adopts", "", LONG=0, MLENV_WATCH=0).succeeds() == ""
    job = run("one_hangs", MLENV_WATCH=0, MLENV_STALL_LIMIT=0.5, MLENV_PROGRESS_LIMIT=0.5)
    time.sleep(6)
    assert job.popen.poll() is None and job.output == ""


def test_a_malformed_limit_is_refused(run):
    assert "MLENV_PROGRESS_LIMIT=soon" in run("train", MLENV_PROGRESS_LIMIT="soon").fails()


# When all ranks hang


def test_ranks_that_all_hang_are_grouped_by_line_and_start_again(run):
    output = run("all_hang", size=3, flags="--max-restarts 1", MLENV_PROGRESS_LIMIT=3).succeeds()
    loader = rf"a DataLoader worker \(pid \d+\), at \S*{line_of(PLAIN, '# the loader')}"
    lines = (
        r"mlenv: [\d:]+ no rank has made progress for \d+ s\.",
        rf"  ranks 0-1 are.* waiting for {loader}.*",
        rf"  rank 2 on \S+ \(pid \d+\) is at {ASLEEP}.*",
        r"  That is past the progress limit, so the ranks exit\.",
    )
    assert re.search("\n".join(lines), output), output
    assert output.count("mlenv:") == 1 and "done\n" in output


def test_the_progress_limit_names_a_rank_that_the_others_wait_for(processes):
    variables = {"MLENV_PROGRESS_LIMIT": 2, "TORCHELASTIC_ERROR_FILE": "error.json"}
    ranks = processes.ranks(PLAIN, 3, "adopts", "012", LIMIT=600, HANGS=1, **variables)
    assert [process.wait(60) for process in ranks] == [124] * 3
    message = json.loads(Path("error.json").read_text())["message"]
    assert re.match(rf"no rank has made progress .* rank 2 on .* at {ASLEEP}", message["message"])
    assert message["extraInfo"]["ranks_at_fault"] == [2]
    assert message["extraInfo"]["stalled_seconds"] >= 2


@pytest.mark.parametrize(("case", "size"), [("some_are_idle", 3), ("only_sends", 2)])
def test_any_ranks_progress_counts(run, case, size):
    assert run(case, size=size, LONG=7, MLENV_PROGRESS_LIMIT=3).succeeds() == "done\n"


def test_a_lone_process_makes_progress_by_its_steps(processes):
    Path("steps.py").write_text(
        "import time, mlenv\n"
        "mlenv.init(progress_limit=2)\n"
        "for step in range(1000):\n"
        "    mlenv.should_stop(min(step, 40))\n"
        "    if step == 40: print('last step', flush=True)\n"
        "    time.sleep(0.1)\n"
    )
    process = processes.start(WARM_PYTHON, "steps.py")
    assert process.wait(90) == 124
    assert re.match(r"last step\nmlenv: .*no rank has made progress.*\n.*steps.py", process.output)


def test_status_shows_a_plain_script_with_its_attempt_and_whole_uptime(processes, run):
    job_id = f"plain{os.getpid()}.server"
    script = "import os, sys, runpy\n"
    script += "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
    script += "    import time; time.sleep(3); sys.exit(1)\n"
    script += "os.environ['TORCHELASTIC_RESTART_COUNT'] = '0'\n"
    script += f"runpy.run_path({str(PLAIN)!r})\n"
    Path("restarted.py").write_text(script)
    command = (*shlex.split(WARM_RUN), "-n2", "--max-restarts=1", "restarted.py", "one_hangs")
    processes.start(*command, variables={"PBS_JOBID": job_id})

    def ask():
        asking = processes.start("mlenv", "status", "--json", job_id)
        found = json.loads(asking.output)[0] if asking.wait(30) == 0 else {}
        return found if (found.get("since_progress") or 0) > 2 else None

    found = eventually(ask, 120)
    assert found["attempt"] == 2 and found["uptime"] > found["since_progress"] + 3
    assert [rank["state"] for rank in found["ranks"]] == ["waits", "runs"]
    title = processes.start("mlenv", "status", job_id).succeeds()
    assert re.match(
        r"job \S+ 2 ranks on 1 node, up .*, attempt 2, last progress \d+ s ago\n", title
    )


# Groups that init() adopts


def test_an_adopted_group_is_watched_under_any_launcher(processes):
    ranks = processes.ranks(PLAIN, 3, "adopts", "012", LIMIT=2, HANGS=1)
    assert [process.wait(60) for process in ranks] == [124] * 3
    assert_blames(2, output_of(ranks))


@pytest.mark.usefixtures("finalising")
@pytest.mark.parametrize("with_mlenv", ["0", "1", "12"])
def test_ranks_without_mlenv_are_not_waited_for(processes, with_mlenv):
    ranks = processes.ranks(PLAIN, 3, "adopts", with_mlenv, LIMIT=3, LONG=2)
    assert [process.succeeds() for process in ranks] == [""] * 3


def test_a_rank_without_mlenv_is_listed_as_unreached(processes):
    ranks = processes.ranks(PLAIN, 3, "adopts", "01", LIMIT=2, HANGS=1)
    assert [process.wait(60) for process in ranks[:2]] == [124] * 2
    assert re.match(r"mlenv: [\d:]+ rank 2 cannot be reached", ranks[0].output)


def test_the_launchers_limit_holds_again_after_an_init_block(run):
    output = run("adopts_for_a_block", LONG=3, MLENV_STALL_LIMIT=6).fails()
    assert output.startswith("after the block\n")
    assert_blames(1, output)
