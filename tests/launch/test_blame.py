"""`mlenv run` names the right rank from its first line to its exit, and keeps the evidence."""

import json
import re
from pathlib import Path

import pytest
import torch
from launch.helpers import PROGRAMS
from launch.journal import events, said, summary_of
from support import WARM_RUN, eventually, free_port, line_of, output_of, script

LATE = PROGRAMS / "late.py"
ASLEEP = rf"\S*{line_of(LATE, '# asleep')} in download"


def at(mark):
    return rf"at \S*{line_of(LATE, mark)}"


def blames(rank, finding=f"is at {ASLEEP}"):
    return rf"rank {rank} on \S+ \(pid \d+\) holds up the job\. It {finding}"


@pytest.fixture
def late(processes):
    def start(*arguments, flags="", size=2, **variables):
        words = f"{WARM_RUN} -n{size} {flags}".split()
        return processes.start(*words, LATE, *arguments, variables=variables)

    return start


@pytest.fixture
def nodes(late):
    """Starts nodes a, b and so on, each with one rank."""

    def start(*arguments, count=2, nnodes=None, flags="", **variables):
        flags += f" --nnodes={nnodes or count} --rdzv-endpoint=127.0.0.1:{free_port()}"
        flags += " --rdzv-backend=c10d --rdzv-conf=last_call_timeout=60,is_host="
        return [
            late(
                *arguments,
                flags=f"{flags}{number == 0} --node-rank={number}",
                size=1,
                NODE="abc"[number],
                **variables,
            )
            for number in range(count)
        ]

    return start


# A timeout ends the waiters first


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"TIMEOUT": 4}, marks=pytest.mark.shipped_default),
        {"KILLED_BY": "SIGABRT", "MLENV_STALL_WARNING": 0},
    ],
    ids=["gloo's timeout", "abort without a report"],
)
def test_the_node_that_was_awaited_is_left_out_and_no_waiter(nodes, variables):
    flags = "--max-restarts=2 --log-dir=logs"
    jobs = nodes("step", count=3, nnodes="2:3", flags=flags, LATE="c", **variables)
    assert "done\n" in "".join(job.succeeds() for job in jobs)
    first, second, last = events("attempt_ended")
    for attempt in (first, second):
        assert (attempt["kind"], attempt["rank"]) == ("stall", 2)
        assert re.match(
            rf"{blames(2)}.* Then rank [01] on \S+ (raised|was killed)", attempt["cause"]
        )
    assert last["result"] == "finished" and "waits as a spare" in jobs[2].output
    assert Path("logs/rank-2.log").read_text().count("in download") == 2


def test_a_rank_that_is_killed_in_a_wait_does_not_count_against_its_node(nodes):
    flags = "--max-restarts=1 --log-dir=logs"
    jobs = nodes("step", nnodes="1:2", flags=flags, LATE="a", KILLED_BY="SIGKILL")
    assert [job.wait() for job in jobs] == [137, 137]
    assert "killed by SIGKILL" in said(jobs[0])[0] and "failures were on" not in output_of(jobs)


def test_a_timeout_in_making_the_group_blames_the_late_rank(late):
    job = late("group", TIMEOUT=4)
    assert job.wait() == 1 and re.search(rf"{blames(1)}.* Then rank 0 raised", said(job)[-1])


# Waits outside a group


@pytest.mark.parametrize(
    ("where", "fault", "finding", "wait"),
    [
        pytest.param(
            "import",
            "asleep",
            f"is at {ASLEEP}",
            f"init_process_group, {at('# the meeting')}",
            marks=[pytest.mark.shipped_default, pytest.mark.life],
        ),
        ("group", "asleep", f"is at {ASLEEP}", f"init_process_group, {at('# the meeting')}"),
        ("group", "gil", "does not answer", "init_process_group"),
        ("roll call", "asleep", f"is at {ASLEEP}", r"the roll call of init\(\)"),
        ("destroy", "asleep", f"is at {ASLEEP}", f"destroy_process_group, {at('# the end')}"),
    ],
)
def test_such_a_wait_is_a_stall(late, where, fault, finding, wait):
    if where == "destroy" and torch.__version__ < "2.10":
        pytest.skip("this gloo holds the GIL while it waits")
    job = late(where, fault, flags="--stall-limit=5 --max-restarts=1 --log-dir=logs")
    assert "done\n" in job.succeeds()
    ended = events("attempt_ended")[0]
    assert (ended["kind"], ended["rank"]) == ("stall", 1)
    assert re.match(
        rf"{blames(1, finding)}.* rank 0 has waited \d+ s for it in {wait}", ended["cause"]
    )
    assert "in download" in Path("logs/rank-1.log").read_text()


def test_a_rank_that_leaves_before_the_group_is_named(late):
    job = late("group", "leaves", flags="--stall-limit=2")
    assert job.wait() == 124 and re.search(blames(1, "has left the job"), said(job)[-1])


def test_across_nodes_it_is_reported_once_and_then_ends_them_all(nodes):
    flags = "--stall-warning=3 --stall-limit=5.5 --log-dir=logs"
    jobs = nodes("group", count=3, flags=flags, LATE="c")
    assert [job.wait() for job in jobs] == [124] * 3
    report = rf"(?m): {blames(2)}.*\n  ranks 0-1 have waited \d s for it in init_process_group"
    assert len(re.findall(report, output_of(jobs))) == 1, output_of(jobs)
    assert [(each["kind"], each["rank"]) for each in events("attempt_ended")] == [("stall", 2)]


def test_the_limit_of_init_beats_the_launchers_in_its_roll_call(late):
    assert late("roll call", flags="--stall-limit=1", OWN_LIMIT=0, SECONDS=3).succeeds() == "done\n"


@pytest.mark.parametrize(("where", "who"), [("group", {"LATE": "all"}), ("exit", {})])
def test_a_slow_start_of_all_and_a_rank_that_works_on_are_healthy(late, where, who):
    flags = "--stall-warning=2 --stall-limit=2 --progress-limit=2"
    assert late(where, flags=flags, SECONDS=5, **who).succeeds() == "done\n"


# All ranks stand still


@pytest.mark.parametrize("where", ["group", "step"])
def test_a_standstill_is_said_once_and_ends_nothing(nodes, where):
    jobs = nodes(where, flags="--stall-warning=0.6", LATE="all", SECONDS=8)
    output = "".join(job.succeeds() for job in jobs)
    line = rf"every rank has stood at one line for \d s\.\n  ranks 0-1 are at {ASLEEP}"
    assert len(re.findall(line, output)) == len(said(*jobs)) == 1, output


def test_a_library_that_works_below_one_line_of_the_users_is_no_standstill(processes):
    source = """
        import sched, time, torch
        plan = sched.scheduler()
        for step in range(10):
            plan.enter(0.6 * step, 0, time.sleep, [0.3])
        plan.run()
    """
    job = processes.start(*WARM_RUN.split(), "-n1", "--stall-warning=0.6", script(source))
    assert job.succeeds() == ""


# mlenv status


@pytest.mark.parametrize(
    ("where", "first"),
    [
        pytest.param("import", "waits in init_process_group", marks=pytest.mark.shipped_default),
        ("step", "waits in all_reduce"),
        ("exit", "has left the job"),
    ],
)
def test_status_shows_each_rank_of_each_node_all_its_life(processes, nodes, where, first):
    job_id = f"whole{free_port()}.server"
    nodes(where, LATE="b", PBS_JOBID=job_id)

    def ask():
        asking = processes.start("mlenv", "status", "--json", job_id)
        if asking.wait(30):
            return False
        (found,) = json.loads(asking.output)
        now = [rank["now"] for rank in found["ranks"]]
        return now[0].startswith(first) and re.match(f"runs at {ASLEEP}", now[1])

    eventually(ask, 90)


# Evidence


def test_the_stacks_of_all_threads_come_once_although_the_gil_is_held(late):
    output = late("step", "gil", flags="--stall-limit=3").fails()
    (stacks,) = re.findall(r"(?s)the stacks of rank 1:\n(.*?)mlenv run:", output)
    assert "in hold_the_gil" in stacks and "in download" in stacks
    assert output.count("the stacks of") == 1


@pytest.mark.shipped_default
def test_the_stack_of_the_awaited_worker_is_in_the_ranks_log(late):
    job = late("step", "loader", flags="--stall-limit=3 --log-dir=logs")
    assert job.wait() == 124 and "the stacks of rank 1 are in logs/rank-1.log." in said(job)
    log = Path("logs/rank-1.log").read_text()
    assert re.search(r"(?s)in _get_data.*DataLoader worker that it waits for.*in download", log)
    assert "in download" not in job.output + Path("logs/rank-0.log").read_text()


@pytest.mark.shipped_default
@pytest.mark.parametrize("flags", ["", "--log-dir=logs"])
def test_a_segfault_leaves_its_stack_and_its_line(late, flags):
    job = late("step", "segfault", flags=flags)
    assert job.wait() == 139
    place = rf"{at('# the crash')} in segfault\."
    ending = r" Its stack is in logs/rank-1\.log\." if flags else ""
    assert re.search(rf"rank 1 was killed by SIGSEGV, {place}{ending}\n$", job.output)
    stack = Path("logs/rank-1.log").read_text() if flags else job.output
    assert stack.count("Fatal Python error: Segmentation fault") == 1


@pytest.mark.shipped_default
def test_the_real_traceback_is_the_last_and_its_line_is_in_the_record(late):
    job = late("step", "raises", flags="--log-dir=logs", size=3)
    assert job.wait() == 1
    cause = rf"rank 2 raised KeyError: 'label', {at('# the error')} in raises, from \S+\."
    last_traceback = job.output.rpartition("Traceback")[2]
    assert re.search(rf"KeyError: 'label'\n(?s:.*)mlenv run: .*{cause}\n$", last_traceback)
    assert re.fullmatch(cause, events("attempt_ended")[0]["cause"])


def test_so_it_is_when_another_rank_is_killed_right_after_its_own_traceback(run):
    source = """
        import os, signal, time
        from pathlib import Path
        def complain(*_):
            os.write(2, b"Traceback of an innocent rank\\n")
            os._exit(1)
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, complain)
            Path("ready").touch()
            time.sleep(60)
        while not Path("ready").exists():
            time.sleep(0.05)
        raise KeyError("label")
    """
    output = run(script(source)).fails()
    assert "innocent" in output and "\nKeyError: 'label'\n" in output.rpartition("Traceback")[2]


@pytest.mark.parametrize("ending", ["os._exit(3)", "os.write(2, b'mlenv: a report'); os._exit(3)"])
def test_our_lines_do_not_stick_to_a_progress_bar(run, ending):
    job = run(script(f"import os, time; os.write(2, b'\\r 50%'); time.sleep(0.3); {ending}"), "-n1")
    assert job.wait() == 3 and job.output.startswith("\r 50%\nmlenv") and len(said(job)) == 1


def test_lost_time_counts_until_the_next_attempts_first_progress(processes):
    source = """
        import os, time, torch.distributed as dist
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        time.sleep(0 if is_first else 3)
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(2.5)
        assert not is_first
        dist.destroy_process_group()
    """
    job = processes.start(
        *WARM_RUN.split(), "-n1", "--max-restarts=1", "--log-dir=logs", script(source)
    )
    job.succeeds()
    assert events("job_ended")[0]["lost_seconds"] >= 3
    assert re.search(
        r"at least \d+ s went to .*, beside any work that was done again", summary_of(job)[0]
    )
