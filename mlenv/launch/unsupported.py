"""Refuses those of torchrun's flags that ask for what `mlenv run` does not do."""

from __future__ import annotations

from mlenv.core.parsers import parse_index, parse_seconds
from mlenv.launch import system
from mlenv.launch.flags import TORCHRUN_ONLY, Flags


def refuse_unsupported(flags: Flags) -> None:
    for flag in TORCHRUN_ONLY:
        if given := flags.get(flag.name):
            given.refuse("mlenv run does not have this")
    if (given := flags.get("max-restarts")) and given.parse(parse_index):
        given.refuse("mlenv run does not restart ranks")
    if (given := flags.get("rdzv-backend")) and given.text not in ("static", "c10d"):
        given.refuse("mlenv run has only static and c10d")
    if (given := flags.get("event-log-handler")) and given.text != "null":
        given.refuse("mlenv run logs no events")
    if given := flags.get("signals-to-handle"):
        passed_on = list(map(system.signal_name, system.PASSED_ON))
        if not {name.strip() for name in given.text.split(",")} <= set(passed_on):
            given.refuse(f"mlenv run passes on only {', '.join(passed_on)}")
    flags.parse("monitor-interval", parse_seconds)  # any is met: a rank's end is seen at once
