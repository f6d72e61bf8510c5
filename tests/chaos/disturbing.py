"""Plays a scenario on the test cluster."""

import contextlib
import heapq
import itertools
import os
import re
import signal
import time
from pathlib import Path

from chaos.scenario import HOSTS
from launch.helpers import family
from launch.journal import CHECKPOINTS, launcher_pid, notes
from support import WARM_RUN, eventually, is_running

from mlenv.launch.processes.system import has_handler

# The ranks keep their own long timeouts, so that a wait for one of those shows as a hang.
SETTINGS = "keep_alive_interval=1,keep_alive_max_attempt=2,last_call_timeout=1,join_timeout=8"
FLAGS = f"--rdzv-endpoint={HOSTS[0]}:29400 --rdzv-conf={SETTINGS} --shutdown-timeout=8"
FLAGS += " --log-dir=logs"


def own_processes():
    """Return those that work in this test's directory, which is also their TMPDIR."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink().is_relative_to(Path.cwd()) and is_running(link.parent.name):
                found.append(int(link.parent.name))
    return set(found) - {os.getpid()}


def send(pids, number):
    own = own_processes()
    for pid in pids:
        if pid in own:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Launcher:
    """One `mlenv run`, and what was done to it."""

    def __init__(self, name, host, process):
        self.name = name
        self.host = host
        self.process = process
        self.suffered = set()
        self.pid = launcher_pid(process)
        # Before that, a signal would only test Python's start.
        eventually(lambda: has_handler(self.pid, signal.SIGTERM) or not self.is_running())

    def is_running(self):
        return self.process.popen.poll() is None

    def has_reported(self):
        """Tell whether the other nodes know how its last ranks have ended."""
        since_ranks_began = self.process.output.rpartition("this node runs its ranks")[2]
        return "have ended: " in since_ranks_began.partition("ranks to end")[2]

    def has_ended_without_ranks(self):
        """Tell whether it was waiting for an attempt when it left, as a spare does."""
        stages = re.findall(r"this node (waits for an attempt|runs its ranks)", self.process.output)
        return stages[-1:] == ["waits for an attempt"]

    def pids(self, to_all):
        while to_all and is_running(self.pid):
            with contextlib.suppress(OSError):  # one has ended meanwhile
                return family(self.pid)
        return [self.pid]


class Disturber:
    def __init__(self, scenario, cluster):
        self._scenario = scenario
        self._cluster = cluster
        self._agenda = []
        self._order = itertools.count()
        self.launchers = []
        self.attempts_with_a_kill = set()
        self.diary = []

    def play(self):
        start = time.monotonic()
        for action in self._scenario.actions:
            self._plan(start + action.time, lambda action=action: self._do(action))
        while self._agenda:
            when, _, work = heapq.heappop(self._agenda)
            time.sleep(max(0, when - time.monotonic()))
            work()
            if not any(launcher.is_running() for launcher in self.launchers):
                return

    def _plan(self, when, work):
        heapq.heappush(self._agenda, (when, next(self._order), work))

    def _do(self, action):
        running = [
            each for each in self.launchers if each.host == action.host and each.is_running()
        ]
        if bool(running) == (action.name == "join"):
            return
        self.diary.append(f"{time.strftime('%X')} {action}")
        if action.name == "join":
            self._join(action.host)
            return

        (launcher,) = running
        launcher.suffered.add(action.name)
        pids = launcher.pids(action.to_all)
        last_rank = [note for note in notes("started") if note["node"] == launcher.name][-1:]
        if action.name.startswith("kill") and not launcher.has_reported():
            self.attempts_with_a_kill |= {note["attempt"] for note in last_rank}
        if action.name == "kill a rank":
            send([note["pid"] for note in last_rank], signal.SIGKILL)
        elif action.name == "stop":
            send(pids, signal.SIGSTOP)
            self._plan(time.monotonic() + action.seconds, lambda: send(pids, signal.SIGCONT))
        else:
            numbers = {"leave": signal.SIGTERM, "kill": signal.SIGKILL, "warn": signal.SIGUSR1}
            send(pids, numbers[action.name])

    def _join(self, host):
        scenario = self._scenario
        name = f"{host}.{len(self.launchers)}"
        flags = scenario.flags.format(number=HOSTS.index(host))
        words = f"{WARM_RUN} -n{scenario.ranks[host]} {FLAGS} {flags}".split()
        variables = {"NODE": name, "MLENV_DEBUG": 1, "TMPDIR": Path.cwd()}
        process = self._cluster(host, *words, CHECKPOINTS, *scenario.arguments, variables=variables)
        self.launchers.append(Launcher(name, host, process))
