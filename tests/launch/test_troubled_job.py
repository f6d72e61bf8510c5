"""The watch, restarts, a bad node and the record together, on a script that uses none of them."""

import re
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS
from launch.journal import events, said, summary_of
from support import ROOT, line_of

from mlenv.launch.record.summary import duration

PROGRAM = PROGRAMS / "plain_lightning.py"
STALL_LIMIT = 10
PROGRESS_LIMIT = 20


@pytest.mark.cluster
@pytest.mark.frameworks
def test_a_lightning_job_outlives_two_hangs_and_a_bad_node(cluster):
    line = (
        f"srun -N3 mlenv run -n1 --nnodes 2:3 --max-restarts 4 --stall-limit {STALL_LIMIT} "
        f"--progress-limit {PROGRESS_LIMIT} --log-dir logs"
    )
    faults = ("hang@node02", "hang@all", "crash@node03", "crash@node03")
    job = cluster("login", *line.split(), PROGRAM, *faults, variables={"PYTHONPATH": ROOT})
    output = job.succeeds(600)

    starts = re.findall(r"training from step (\d+) on (\d) ranks", output)
    assert [size for _, size in starts] == ["3", "3", "3", "3", "2"]
    steps = [int(step) for step, _ in starts]
    assert steps == sorted(set(steps)) and "finished 40 steps" in output

    one_hangs, all_hang, *crashes, last = events("attempt_ended")
    stuck_at = line_of(PROGRAM, "time.sleep")
    assert (one_hangs["kind"], one_hangs["rank"], one_hangs["host"]) == ("stall", 1, "node02")
    assert all_hang["kind"] == "stall" and not all_hang.keys() & {"rank", "host"}
    assert stuck_at in one_hangs["cause"] and stuck_at in all_hang["cause"]
    assert [each["host"] for each in crashes] == ["node03"] * 2
    error = "rank 2 on node03 raised RuntimeError: uncorrectable ECC error"
    raised_at = line_of(PROGRAM, "raise RuntimeError")
    assert all(re.match(rf"{error}, at \S*{raised_at} ", each["cause"]) for each in crashes)
    assert last["result"] == "finished"
    assert [(each["attempt"], each["host"]) for each in events("node_left_out")] == [(5, "node03")]
    assert events("attempt_started")[-1]["hosts"] == ["node01", "node02"]
    assert not re.search(r"rank 2 .*holds up the job", output)

    (end,) = events("job_ended")
    assert STALL_LIMIT + PROGRESS_LIMIT < end["lost_seconds"] < end["seconds"]
    headline, *rows, bad_node = summary_of(job)
    assert headline == (
        f"finished after 5 attempts in {duration(end['seconds'])}; "
        f"at least {duration(end['lost_seconds'])} went to stalls and restarts, "
        "beside any work that was done again."
    )
    assert [re.split(r" {2,}", row, maxsplit=2) for row in rows] == [
        [f"attempt {each['attempt']}", duration(each["seconds"]), each["cause"]]
        for each in (one_hangs, all_hang, *crashes)
    ]
    assert bad_node == "2 of the 4 failures were on node03, which was then left out."

    restarts = [line[:14] for line in said(job) if line.startswith("restart")]
    assert restarts == [f"restart {number} of 4" for number in (1, 2, 3, 4)]
    marks = re.findall(r"(?m)^mlenv run: .*: attempt (\d), ", Path("logs/rank-0.log").read_text())
    assert marks == ["2", "3", "4", "5"]
