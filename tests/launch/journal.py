"""Reads what `mlenv run` has said, and what the ranks of programs/checkpoints.py have noted."""

import json
import re
from pathlib import Path

from launch.helpers import PROGRAMS
from support import WARM_PYTHON, eventually

CHECKPOINTS = PROGRAMS / "checkpoints.py"


def said(*jobs):
    """Return the launchers' own lines, without their dates."""
    output = "".join(job.output for job in jobs)
    return re.findall(r"(?m)^mlenv run: \d{4}-\S+ \S+: (.*)", output)


def summary_of(job):
    """Return the lines of the job's summary, without the date and the indent."""
    pattern = r"(?m)^mlenv run: \S+ \S+: (\w+ after \d+ attempt.*(?:\n  .*)*)"
    (text,) = re.findall(pattern, job.output)
    return text.split("\n  ")


def events(*names):
    """Return those events of logs/events.jsonl, or all."""
    path = Path("logs/events.jsonl")
    found = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [event for event in found if not names or event["event"] in names]


def ends_of_attempts():
    return [event["result"] for event in events("attempt_ended")]


def launcher_pid(job):
    """Return the id of a `WARM_RUN` that the test has started, also on a host of the cluster."""
    written = Path(WARM_PYTHON).with_name(f"pid-of-{job.popen.pid}")
    return int(eventually(lambda: written.exists() and written.read_text()))


def notes(*events):
    path = Path("journal")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [note for note in map(json.loads, whole_lines) if note["event"] in events]


def whole_attempts(*events):
    """Return the world's size by attempt, of those in which every rank has noted such an event."""
    found = notes(*events)
    attempts = [note["attempt"] for note in found]
    return {n["attempt"]: n["size"] for n in found if attempts.count(n["attempt"]) == n["size"]}
