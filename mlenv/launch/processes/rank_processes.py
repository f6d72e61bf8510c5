"""The supervisor's record of its ranks' processes, and the only code that signals them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable

from mlenv.core.log import debug
from mlenv.core.waiting import poll
from mlenv.launch.processes import system
from mlenv.launch.processes.event_loop import EventLoop
from mlenv.launch.processes.starting import Child

_SESSION_CHECK_INTERVAL = 0.5  # each check reads all of /proc

# Takes a rank's index, its status and the time of its exit.
ExitHandler = Callable[[int, int, float], None]


class RankProcesses:
    """Each rank leads a session, which holds all that it starts.

    A process id may go to a stranger once its process has been reaped and its session is empty.
    So an id is signalled only while it is sure to be a rank's, and is forgotten after that.
    """

    def __init__(self, loop: EventLoop, *, are_programs: bool) -> None:
        self._loop = loop
        self._are_programs = are_programs  # of `--no-python`, which may be shells
        self._running: dict[int, Child] = {}  # by index, until the exit has been handled
        self._reaped: set[int] = set()  # indices; known to the threads ahead of that
        self._with_children: dict[int, int] = {}  # by index: ids of ended ranks whose children run
        self._sent_to_rank_alone: set[tuple[int, int]] = set()  # indices and signals

    @property
    def running(self) -> list[int]:
        """The indices of the ranks whose exit has yet to be handled."""
        return list(self._running)

    @property
    def pids(self) -> list[int]:
        """Those of the running ranks."""
        return [child.pid for child in self._running.values()]

    @property
    def with_children(self) -> list[int]:
        """The indices of the ranks that have ended and left processes behind."""
        return list(self._with_children)

    def add(self, index: int, child: Child) -> None:
        self._running[index] = child

    def reap_in_background(self, on_exit: ExitHandler) -> None:
        """Have the loop call `on_exit` for each rank that exits, which must `remove()` it."""
        for index, child in self._running.items():
            self._loop.in_thread(functools.partial(self._reap, index, child, on_exit))

    def _reap(self, index: int, child: Child, on_exit: ExitHandler) -> None:
        status = child.wait()
        self._reaped.add(index)
        self._loop.post(functools.partial(on_exit, index, status, time.time()))

    def remove(self, index: int, status: int, *, kill_children: bool) -> None:
        """Take a rank that has exited off the record, or keep it there for its children."""
        pid = self._running.pop(index).pid
        if kill_children:
            system.kill_sessions([pid])
        elif system.session_is_running(pid):
            self._with_children[index] = pid
            self._loop.in_thread(functools.partial(self._forget_with_last_child, index, pid))
            if (index, -status) in self._sent_to_rank_alone:
                system.send_to_group(pid, -status)  # a shell has died of what was for its child

    def _forget_with_last_child(self, index: int, pid: int) -> None:
        while system.session_is_running(pid):
            time.sleep(_SESSION_CHECK_INTERVAL)
        del self._with_children[index]

    def has_children_left(self, index: int) -> bool:
        """Tell whether anything still runs that an ended rank had started."""
        pid = self._with_children.get(index)
        return pid is not None and system.session_is_running(pid)

    def _living(self) -> dict[int, int]:
        """Return the process ids that are sure to be the ranks' own, by index."""
        running = self._running.copy()  # the main thread may change it meanwhile
        return {index: child.pid for index, child in running.items() if index not in self._reaped}

    def send(self, number: int, indices: Iterable[int] | None = None) -> None:
        """Signal these ranks, or all. A script's workers are left alone."""
        living = self._living()
        chosen = list(living) if indices is None else sorted(living.keys() & indices)
        if chosen:
            debug("sending %s to local ranks %s", system.signal_name(number), chosen)
        for index in chosen:
            if self._are_programs:
                self._send_to_program(index, living[index], number)
            else:
                system.send(living[index], number)

    def _send_to_program(self, index: int, pid: int, number: int) -> None:
        """Reach the script behind a shell too.

        A warning goes to the whole group only once the program has died of it, since a script's
        workers may have no handler.
        """
        if number in system.ENDING and system.send_to_group(pid, number):
            return
        system.send(pid, number)
        self._sent_to_rank_alone.add((index, number))

    def send_to_groups(self, number: int) -> None:
        """Signal each rank and what it has started."""
        for pid in self._living().values():
            system.send_to_group(pid, number)

    def send_once_handled(self, numbers: Iterable[int]) -> None:
        """Send each rank these signals as soon as it has a handler for them. This blocks."""
        owed = {(index, number) for number in numbers for index in self._living()}

        def send_what_is_due() -> bool:
            living = self._living()
            for index, number in sorted(owed):
                if index not in living:
                    owed.remove((index, number))
                elif system.has_handler(living[index], number):
                    system.send(living[index], number)
                    owed.remove((index, number))
            return not owed

        poll(send_what_is_due, None)  # it ends with the ranks

    def kill_all(self) -> None:
        """Kill the ranks and all that they have started."""
        system.kill_sessions([*self.pids, *self._with_children.copy().values()])
