"""A job's record: the launcher's lines, the summary, events.jsonl, and the marks in the logs."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from launch.journal import CHECKPOINTS, ends_of_attempts, events, notes, said, summary_of
from support import WARM_RUN, eventually, free_port, restart_requeued, script

from mlenv.launch.record.summary import duration

DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
FAILS_FIRST = "printf unfinished; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"


@pytest.fixture
def start(processes):
    def start(flags, *command, **variables):
        line = f"{WARM_RUN} -n2 --log-dir=logs {flags}"
        return processes.start(*line.split(), *command, variables=variables)

    return start


def shell(source):
    return "--no-python", "sh", "-c", source


CRASHES_AND_STALLS = """
    import json, os, sys, time
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank = int(os.environ["RANK"])
    print("began", os.environ["MLENV_RUN_STARTED"])
    if (attempt, rank) == (0, 1):
        raise KeyError("shard")
    if (attempt, rank) == (1, 1):  # as the watch leaves
        time.sleep(1.5)
        facts = {"ranks_at_fault": [0], "stalled_seconds": 1.25}
        with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
            json.dump({"message": {"message": "rank 0 holds it up.", "extraInfo": facts}}, file)
        os._exit(124)
    time.sleep(600 if attempt < 2 else 0)
"""


@pytest.mark.shipped_default
def test_the_summary_and_the_events_tell_of_each_attempt(start):
    before = time.time()
    job = start("--max-restarts=3", script(CRASHES_AND_STALLS))
    assert len(re.findall(rf"(?m)^mlenv run: {DATE}: ", job.succeeds())) == 4
    names = [event["event"] for event in events()]
    assert names == ["job_started", *["attempt_started", "attempt_ended"] * 3, "job_ended"]
    times = [event["time"] for event in events()]
    assert [before, *times] == sorted([before, *times])

    crash, stall, last = events("attempt_ended")
    assert (crash["attempt"], crash["kind"], crash["rank"]) == (1, "failure", 1)
    assert (stall["attempt"], stall["kind"], stall["rank"]) == (2, "stall", 0)
    assert crash["host"] == stall["host"] == os.uname().nodename
    assert last["result"] == "finished" and "cause" not in last
    (end,) = events("job_ended")
    assert 1.25 < end["lost_seconds"] < end["seconds"] and end["status"] == 0

    headline, *rows = summary_of(job)
    assert headline == (
        f"finished after 3 attempts in {duration(end['seconds'])}; "
        f"at least {duration(end['lost_seconds'])} went to stalls and restarts, "
        "beside any work that was done again."
    )
    assert [re.split(r" {2,}", row) for row in rows] == [
        [
            "attempt 1",
            duration(crash["seconds"]),
            "rank 1 raised KeyError: 'shard', at program.py:7.",
        ],
        ["attempt 2", duration(stall["seconds"]), "rank 0 holds it up."],
    ]
    (began,) = set(re.findall(r"began (\S+)", job.output))
    assert before <= float(began) <= times[0]


def test_durations():
    texts = [duration(seconds) for seconds in (0.2, 59.7, 965, 34800, 200000)]
    assert texts == ["0 s", "1 min 00 s", "16 min 05 s", "9 h 40 min", "55 h 33 min"]


def test_a_healthy_job_has_events_but_says_nothing(start):
    assert start("", *shell("true")).succeeds() == ""
    assert ends_of_attempts() == ["finished"] and Path("logs/rank-0.log").read_text() == ""


def test_a_single_attempt_is_summed_up_in_one_line(start):
    job = start("-n1", *shell("exit 3"))
    assert job.wait() == 3
    line = rf"mlenv run: {DATE}: failed after \d+ s: rank 0 exited with status 3\n"
    assert re.fullmatch(line, job.output)
    assert events()[-1].items() >= {"event": "job_ended", "result": "failed", "status": 3}.items()


def test_a_later_attempt_is_marked_on_a_line_of_its_own(start):
    start("-n1 --max-restarts=1", *shell(FAILS_FIRST)).succeeds()
    marked = rf"unfinished\nmlenv run: {DATE}: attempt 2, rank 0 on \S+\nunfinished"
    assert re.fullmatch(marked, Path("logs/rank-0.log").read_text())


def test_a_ranks_text_stays_text(start):
    message = '"}\x1b[2J\x08 %s {0} é \udcff' + "x" * 5000 + '\n{"event": "job_ended"}'
    job = start("-n1 --max-restarts=1 -r3", script(f"raise ValueError({message!a})"))
    assert job.wait() == 1 and len(events("job_ended")) == 1
    assert Path("logs/events.jsonl").read_text().isascii()
    cause = events("attempt_ended")[0]["cause"]
    assert cause == f"rank 0 raised ValueError: {message}"[:2000]
    assert all(line.isprintable() for line in (*said(job), *summary_of(job)))


def test_a_killed_job_leaves_whole_lines_and_the_next_run_appends(start):
    job = start("-n1 --max-restarts=1000", *shell("false"))
    eventually(lambda: "restart 3 of" in job.output)
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    lines = Path("logs/events.jsonl").read_text().splitlines(keepends=True)
    assert len(lines) > 5 and all(json.loads(line) and line.endswith("\n") for line in lines)
    start("", *shell("true")).succeeds()
    assert len(events("job_started")) == 2 and len(events()) == len(lines) + 4


def test_a_write_that_is_cut_short_leaves_no_half_line(processes):
    Path("logs").mkdir()
    Path("logs/events.jsonl").write_text(json.dumps({"event": "x" * (2**20 - 400)}) + "\n")
    line = f"prlimit --fsize={2**20} mlenv run -n1 --log-dir=logs --max-restarts=5"
    output = processes.start(*line.split(), "--no-python", "false").fails()
    assert output.count("cannot write to") == 1 and "restart 5 of 5" in output
    assert Path("logs/events.jsonl").read_text().endswith("}\n") and len(events()) > 1


def test_a_full_disk_for_the_events_ends_no_rank_but_shows_in_the_status(start):
    Path("logs").mkdir()
    Path("logs/events.jsonl").symlink_to("/dev/full")
    job = start("", *shell("echo ran"))
    assert job.wait() == 1 and job.output.count("ran\n") == 2
    (line,) = said(job)
    assert "events.jsonl: No space left" in line


DECLARES = """
    import os, mlenv
    os.environ["LR"] = os.environ["RANK"] + os.environ.get("ENDING", "")
    rate = mlenv.declare("LR", float, same_on_all_ranks=True)
    mlenv.init()
"""


@pytest.mark.parametrize(("ending", "words"), [("", "LR differs"), ("x", "raised .*ConfigError")])
@pytest.mark.shipped_default
def test_an_error_that_no_restart_can_cure_uses_none(start, ending, words):
    job = start("--max-restarts=5", script(DECLARES), ENDING=ending)
    assert job.wait() == 1
    cause, remark = said(job)
    assert re.search(words, cause) and remark.startswith("not restarting")
    assert [event["kind"] for event in events("attempt_ended")] == ["incurable"]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
@pytest.mark.shipped_default
def test_a_planned_stop_is_no_failure(start, number):
    job = start("--max-restarts=2", CHECKPOINTS)
    eventually(lambda: len(notes("training")) == 2)
    job.popen.send_signal(number)
    assert job.succeeds() == "" and ends_of_attempts() == ["stopped"]
    assert number.name in events("attempt_ended")[0]["cause"]
    assert events()[-1].items() >= {"result": "stopped", "lost_seconds": 0}.items()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_ranks_that_die_of_a_signal_from_outside_have_not_failed(start, number):
    job = start("--max-restarts=2", script("import time; print('ready'); time.sleep(600)"))
    eventually(lambda: job.output.count("ready\n") == 2)
    job.popen.send_signal(number)
    assert job.wait() == 128 + number and ends_of_attempts() == ["stopped"]
    (line,) = said(job)
    assert line.startswith("stopped: ")


STUCK_IN_EXIT = """
    import atexit, sys, threading, time, torch.distributed as dist
    dist.init_process_group("gloo")
    time.sleep(1)  # for the watch to link the ranks
    dist.barrier()
    if dist.get_rank() == int(sys.argv[1]):
        {stick}
        raise KeyError("shard")
    dist.barrier()
"""


@pytest.mark.parametrize(
    ("rank", "stick"),
    [
        (0, "atexit.register(time.sleep, 600)"),
        (1, "threading.Thread(target=time.sleep, args=(600,)).start()"),
    ],
)
@pytest.mark.shipped_default
def test_a_rank_that_has_crashed_is_not_said_to_hold_up_the_job(start, rank, stick):
    job = start("--stall-limit=3", script(STUCK_IN_EXIT.format(stick=stick)), rank)
    assert job.wait() == 1 and f"rank {rank} raised KeyError: 'shard', at " in said(job)[-1]
    assert "has failed at" in job.output and "holds up" not in job.output


def test_nodes_that_are_started_apart_tell_the_story_once_and_each_its_own_end(start):
    flags = f"-n1 --nnodes=2 --max-restarts=1 --rdzv-endpoint=127.0.0.1:{free_port()}"
    command = shell("[ $RANK = 0 ] && exec sleep 600; exit 7")
    first, second = (start(f"{flags} --node-rank={number}", *command) for number in (0, 1))
    assert first.wait() == second.wait() == 7
    restart, last, headline = said(first)
    assert restart.startswith("restart 1 of 1: rank 1") and headline.startswith("failed after 2")
    assert said(second) == [last] and last.startswith("no restart is left: rank 1")
    assert ends_of_attempts() == ["failed", "failed"]


@pytest.mark.parametrize("killed", [0, 1])
def test_the_node_that_is_left_sums_up_a_job_that_cannot_restart(start, killed):
    flags = f"-n1 --nnodes=2 --max-restarts=1 --rdzv-endpoint=127.0.0.1:{free_port()}"
    flags += " --rdzv-conf=keep_alive_interval=0.5"
    command = shell("echo ran; exec sleep 600")
    jobs = [start(f"{flags} --node-rank={n}", *command, MLENV_RENDEZVOUS_TIMEOUT=8) for n in (0, 1)]
    eventually(lambda: all("ran\n" in job.output or job.popen.poll() for job in jobs))
    assert all("ran\n" in job.output for job in jobs), [job.output for job in jobs]
    os.kill(jobs[killed].pid, signal.SIGKILL)
    survivor = jobs[1 - killed]
    assert "cannot restart" in survivor.fails()
    assert re.search(rf"failed after (1 attempt.*\n.*|\d+ s:) lost node {killed}", survivor.output)
    assert [event["kind"] for event in events("attempt_ended")] == ["lost_node"]
    assert events()[-1].items() >= {"event": "job_ended", "result": "failed"}.items()


def test_a_node_that_wakes_after_the_job_has_ended_adds_nothing_to_the_record(start):
    flags = f"-n1 --nnodes=2 --rdzv-endpoint=127.0.0.1:{free_port()}"
    flags += " --rdzv-conf=keep_alive_interval=0.5"
    command = shell("echo ran; until [ -e fail-$RANK ]; do sleep 0.05; done; exit 7")
    first, second = (start(f"{flags} --node-rank={number}", *command) for number in (0, 1))
    eventually(lambda: "ran\n" in first.output and "ran\n" in second.output)
    os.kill(second.pid, signal.SIGSTOP)
    Path("fail-0").touch()
    first.fails()
    record = events()
    os.kill(second.pid, signal.SIGCONT)
    second.fails()
    assert events() == record and record[-1]["event"] == "job_ended"


@pytest.mark.cluster
def test_under_srun_every_line_comes_once(cluster):
    line = f"srun -N3 {WARM_RUN} -n1 --max-restarts=1"
    job = cluster("login", *line.split(), *shell("[ $RANK != 2 ] && exec sleep 600; exit 7"))
    assert job.wait() == 7
    assert [line.split()[0] for line in said(job)] == ["restart", "no", "failed"]
    assert summary_of(job)[-1] == "Both failures were on node03. Keep it out of the next job."


REQUEUES = """
    import os, mlenv
    with mlenv.init():
        if "SLURM_RESTART_COUNT" not in os.environ:
            assert mlenv.get_restart_count() or mlenv.is_master(), "planted"
            mlenv.request_stop("time")
            while not mlenv.should_stop():
                mlenv.barrier()
            mlenv.requeue()
"""


@pytest.mark.cluster
@pytest.mark.shipped_default
def test_a_crash_is_a_failure_and_a_requeue_is_none(cluster):
    line = f"srun {WARM_RUN} -n1 --max-restarts=3 --log-dir=logs {script(REQUEUES)}"
    flags = ("--parsable", "-N2", "--requeue", "--open-mode=append", "-o", "out")
    job = cluster("login", "sbatch", *flags, "--wrap", line).succeeds().strip()
    restart_requeued(cluster, job)
    eventually(lambda: len(events("job_ended")) == 2)
    assert ends_of_attempts() == ["failed", "stopped", "finished"]
    assert [event["requeues"] for event in events("job_started")] == [0, 1]
    assert Path("out").read_text().count("stopped after 2 attempts") == 1
    assert "attempt 1 after requeue 1, rank 1 on node0" in Path("logs/rank-1.log").read_text()
