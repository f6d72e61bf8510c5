"""What the supervisor makes of the way in which a script's rank has ended."""

import json
import os

import pytest
from support import PYTHON, script

from mlenv.launch.processes.caller import launch
from mlenv.launch.processes.failure import Reason
from mlenv.launch.processes.folder import new_folder
from mlenv.launch.processes.local_job import ERROR_FILE, LocalJob, RankSetup


def outcome_of(source):
    environ = dict(os.environ)
    own = {"RANK": "0", ERROR_FILE: os.path.abspath("error.json")}
    rank = RankSetup(environ | own, [script(source)])
    job = LocalJob(None, "script", [rank], "spawn", environ, None, (PYTHON,), time_limit=60)
    with new_folder() as folder, launch(folder, job) as running:
        return running.wait()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("1 / 0", Reason.FAILURE),
        ("raise RuntimeError('Connection reset by peer')", Reason.CONSEQUENCE),
        ("import mlenv; mlenv.declare('NEVER_SET', int).get()", Reason.INCURABLE),
        ("import mlenv\ntry: open('absent')\nfinally: raise mlenv.ConfigError()", Reason.FAILURE),
        ("raise SystemExit(124)", Reason.FAILURE),
    ],
)
def test_the_reason_follows_from_what_was_raised(source, reason):
    (failure,) = outcome_of(source).failures
    assert failure.reason is reason


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"ranks_at_fault": [3, 5], "stalled_seconds": 7.5}, ((3, 5), 7.5)),
        ({"ranks_at_fault": ["3"], "stalled_seconds": float("nan")}, ((), 0)),
        ("text", ((), 0)),
    ],
)
def test_a_stalls_details_are_taken_only_if_they_are_well_formed(details, expected):
    with open("error.json", "w") as file:
        json.dump({"message": {"message": "rank 3 holds up the job", "extraInfo": details}}, file)
    (failure,) = outcome_of("raise SystemExit(124)").failures
    assert (failure.reason, failure.text) == (Reason.STALL, "rank 3 holds up the job")
    assert (failure.ranks_at_fault, failure.stalled_seconds) == expected


def test_a_stop_is_told_from_a_run_to_the_end():
    source = "import mlenv, signal\nmlenv.stop_on(signal.SIGUSR1)\n{}\nmlenv.should_stop(1)"
    finished = outcome_of(source.format("pass"))
    assert finished.ran_to_end and finished.stop_reason == ""
    stopped = outcome_of(source.format("signal.raise_signal(signal.SIGUSR1)"))
    assert not stopped.ran_to_end and "SIGUSR1" in stopped.stop_reason
