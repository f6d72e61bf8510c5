"""Makes the processes of a job's ranks, each with its channels for output."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mlenv.launch import rank, system
from mlenv.launch.exiting import disown_inherited_objects
from mlenv.launch.job import Folder, Job, Streams, Work
from mlenv.launch.output import Relay, Screen, open_channel


class Started(NamedTuple):
    pid: int
    wait: Callable[[], int]  # returns the status
    relays: list[Relay]  # not yet running, so that no rank is forked from a process with threads


def start_ranks(
    folder: Folder, job: Job, streams: Streams, screens: tuple[Screen, Screen], work: Work | None
) -> Iterator[Started]:
    disown_inherited_objects(exit_handlers_too=job.start_method == "fork")
    nothing = os.open(os.devnull, os.O_RDONLY)
    ours = [streams.lifeline, streams.stdout, streams.stderr, streams.outcome]

    def become_rank(index: int, standard: tuple[int, int, int], listener: int) -> None:
        system.close_all(ours)
        rank.after_fork(folder, job, index, standard, listener, work)

    for index, environ in enumerate(job.environs):
        prefixes = job.output(index).prefixes
        count = 1 if job.one_destination and prefixes[0] == prefixes[1] else 2
        readers, writers = zip(*map(open_channel, job.terminals[:count]), strict=True)
        ours += readers
        channels = zip(readers, screens, prefixes, strict=False)
        relays = [Relay(*channel, may_prompt=index == 0) for channel in channels]
        stdin, listener = (-1, -1) if index else (streams.stdin, streams.listener)
        standard = (nothing if stdin < 0 else stdin, writers[0], writers[-1])
        if job.start_method == "spawn":
            process = subprocess.Popen(
                system.python_command(rank.__name__, folder.path, index, listener),
                stdin=standard[0],
                stdout=standard[1],
                stderr=standard[2],
                pass_fds=[listener] if listener >= 0 else [],
                env=environ,
                start_new_session=system.IS_POSIX,
            )
            yield Started(process.pid, process.wait, relays)
        else:
            pid = system.fork(functools.partial(become_rank, index, standard, listener))
            yield Started(pid, functools.partial(_wait_for, pid), relays)
        system.close_all([*writers, listener])


def _wait_for(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
