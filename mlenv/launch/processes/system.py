"""What differs between operating systems in starting, signalling and ending a process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
from collections.abc import Collection, Iterable

from mlenv.core.process import read_proc, task_state
from mlenv.core.waiting import poll

IS_POSIX = os.name == "posix"
# macOS's system libraries do not survive a fork.
CAN_FORK_SAFELY = IS_POSIX and sys.platform != "darwin"


def _existing(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


ENDING = _existing("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
WARNINGS = _existing("SIGUSR1", "SIGUSR2")  # of a scheduler, after which the job goes on
PASSED_ON = [*ENDING, *WARNINGS]
# Schedulers signal every process of a job. Only the caller and the ranks should react.
HELD = [*PASSED_ON, *_existing("SIGTSTP")]
# How far apart one sender's signals to two processes of a job may arrive.
SAME_SIGNAL_SECONDS = 0.5
# Asks a rank for its stack. Ignored by default, so it cannot kill one that is still starting.
STACK_SIGNAL = getattr(signal, "SIGURG", None)
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_IONBF = 2
_TIME_FOR_TRACKERS = 3.0
_TIME_TO_DIE = 30.0  # freeing a GPU's memory takes a while


# Signals


def hold_signals(hold: bool) -> None:
    """Block or unblock those in `HELD`. A blocked one waits, and is inherited as blocked."""
    if IS_POSIX:
        signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, HELD)


def reset_signal_handlers() -> None:
    """Give those in `HELD` the handlers that a new interpreter would have."""
    for number in HELD:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        elif not stays_ignored(number):
            signal.signal(number, signal.SIG_DFL)


def has_handler(pid: int, number: int) -> bool:
    """Tell whether a process catches a signal. False where the system does not tell."""
    caught = re.search(r"SigCgt:\s*(\w+)", read_proc(f"{pid}/status"))
    if caught is None:
        return False
    mask = int(caught[1], 16)
    return bool(mask & (1 << (number - 1)))


def stays_ignored(number: int) -> bool:
    """Tell whether `nohup`, or a shell for its background job, has turned a signal off."""
    is_terminals = number in _existing("SIGHUP", "SIGQUIT", "SIGTSTP")
    return is_terminals and signal.getsignal(number) == signal.SIG_IGN


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


# This process


def inherited_traits() -> tuple[object, ...]:
    """Return what a child takes over from this process, beside its variables and directory."""
    import resource  # which Windows lacks

    traits: list[object] = [os.geteuid(), os.getegid(), os.getgroups(), os.nice(0)]
    limits = (number for name, number in vars(resource).items() if name.startswith("RLIMIT_"))
    traits += map(resource.getrlimit, limits)
    # `os.umask()` reads by writing, under other threads' feet.
    traits += re.findall(r"(?:Umask|Cpus_allowed):.*", read_proc("thread-self/status"))
    return tuple(traits)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def unbuffer_c_output() -> None:
    """As `python -u` does, so that nothing that a library prints is lost if the rank is killed."""
    if IS_POSIX:
        libc = ctypes.CDLL(None)
        name = "stdout" if sys.platform == "linux" else "__stdoutp"
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, name), None, _IONBF, ctypes.c_size_t(0))


def occupy_standard_descriptors() -> None:
    """Open any of 0, 1 and 2 that is closed, or a pipe of ours would get its number."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def close_all(descriptors: Iterable[int]) -> None:
    """Close each descriptor. -1 stands for none."""
    for descriptor in descriptors:
        if descriptor >= 0:
            os.close(descriptor)


# Other processes


def send(pid: int, number: int) -> None:
    """Signal a process, if it is still there."""
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def send_to_group(pid: int, number: int) -> bool:
    """Signal a rank and what it has started, such as its workers. Tell whether that worked."""
    if IS_POSIX:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)
            return True
    return False


def session_is_running(pid: int) -> bool:
    """Tell whether a rank, or anything that it has started, still runs."""
    if sys.platform == "linux":
        return bool(_members([pid]))
    return send_to_group(pid, 0)


def kill_sessions(pids: Collection[int]) -> None:
    """Kill these ranks and all that they have started, and wait until that is gone."""
    if sys.platform != "linux":
        for pid in pids:
            if IS_POSIX:
                send_to_group(pid, KILL)
            else:
                send(pid, KILL)
    elif pids:
        # The tracker of `multiprocessing` removes the others' shared memory, and then ends.
        are_gone = poll(lambda: _kill_members(pids, spare_trackers=True), _TIME_FOR_TRACKERS)
        if not are_gone:
            poll(lambda: _kill_members(pids, spare_trackers=False), _TIME_TO_DIE)


def _kill_members(sessions: Collection[int], *, spare_trackers: bool) -> bool:
    """Kill the processes of these sessions. Return True if there were none left."""
    members = _members(sessions)
    for pid in members:
        is_spared = spare_trackers and "resource_tracker" in read_proc(f"{pid}/cmdline")
        if not is_spared:
            send(pid, KILL)
    return not members


def _members(sessions: Collection[int]) -> list[int]:
    """Return the living processes of these sessions, on Linux."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions and _is_alive(pid):
                found.append(pid)
    return found


def _is_alive(pid: int) -> bool:
    """Tell whether any thread of a process runs, since its memory is freed only with the last.

    A zombie does not count: a container's first process may never collect it.
    """
    tasks = os.listdir(f"/proc/{pid}/task")
    return any(task_state(f"{pid}/task/{task}") not in ("", "Z") for task in tasks)
