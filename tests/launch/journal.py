"""Reads what the ranks of programs/checkpoints.py have noted."""

import json
from pathlib import Path

from launch.helpers import PROGRAMS

CHECKPOINTS = PROGRAMS / "checkpoints.py"


def notes(*events):
    path = Path("journal")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [note for note in map(json.loads, whole_lines) if note["event"] in events]


def whole_attempts(*events):
    """Return the world's size by attempt, of those in which every rank has noted such an event."""
    found = notes(*events)
    attempts = [note["attempt"] for note in found]
    return {n["attempt"]: n["size"] for n in found if attempts.count(n["attempt"]) == n["size"]}
