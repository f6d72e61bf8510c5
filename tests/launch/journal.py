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
    return re.findall(r"(?m)^mlenv run: (?:\d{4}-\S+ \S+: )?(.*)", output)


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
