"""What differs between operating systems in signalling and ending a process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from mlenv.core.process import read_proc, task_state
from mlenv.core.waiting import poll

IS_POSIX = os.name == "posix"
# macOS's system libraries do not survive a fork.
CAN_FORK_SAFELY = IS_POSIX and sys.platform != "darwin"
PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
ENDING = [number for number in PASSED_ON if not number.name.startswith("SIGUSR")]
# Schedulers signal every process of a job. Only the caller and the ranks should react.
HELD = [*PASSED_ON, *([signal.SIGTSTP] if IS_POSIX else [])]
# How far apart one sender's signals to two processes of a job may arrive.
SAME_SIGNAL_SECONDS = 0.5
# Asks a rank for its stack. Ignored by default, so it cannot kill one that is still starting.
STACK_SIGNAL = getattr(signal, "SIGURG", None)
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_IONBF = 2
_ARGUMENTS_ADDRESSES = slice(45, 47)  # arg_start and arg_end of proc(5), counted after the name
_TIME_FOR_THREADS = 0.5
_TIME_FOR_TRACKERS = 3.0
_TIME_TO_DIE = 30.0  # freeing a GPU's memory takes a while


def hold_signals(hold: bool) -> None:
    if IS_POSIX:
        signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, HELD)


def has_handler(pid: int, number: int) -> bool:
    """False where the system does not tell."""
    caught = re.search(r"SigCgt:\s*(\w+)", read_proc(f"{pid}/status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def stays_ignored(number: int) -> bool:
    """Tell whether `nohup`, or a shell for its background job, has turned a signal off."""
    of_terminal = IS_POSIX and number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
    return of_terminal and signal.getsignal(number) == signal.SIG_IGN


def inherited_traits() -> tuple[object, ...]:
    """Return what a child takes over from this process, beside its variables and directory."""
    import resource

    traits: list[object] = [os.geteuid(), os.getegid(), os.getgroups(), os.nice(0)]
    limits = (number for name, number in vars(resource).items() if name.startswith("RLIMIT_"))
    traits += map(resource.getrlimit, limits)
    # `os.umask()` reads by writing, under other threads' feet.
    traits += re.findall(r"(?:Umask|Cpus_allowed):.*", read_proc("thread-self/status"))
    return tuple(traits)


def wait_for_native_threads() -> None:
    """Leave the GIL to the threads of C libraries until all of them sleep."""
    ours = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    tasks = [task.name for task in Path("/proc/self/task").glob("*") if int(task.name) not in ours]
    end, quiet_rounds = time.monotonic() + _TIME_FOR_THREADS, 0
    while tasks and quiet_rounds < 2 and time.monotonic() < end:
        time.sleep(0.001)
        is_busy = any(task_state(f"self/task/{task}") in ("R", "D") for task in tasks)
        quiet_rounds = 0 if is_busy else quiet_rounds + 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def set_command_line(words: Iterable[str]) -> None:
    """Have `ps` show `words`, as far as they fit in the place of those that it shows now."""
    columns = read_proc("self/stat").rpartition(")")[2].split()
    with contextlib.suppress(OSError, ValueError):  # not Linux, or a sandbox
        start, end = map(int, columns[_ARGUMENTS_ADDRESSES])
        text = b"\0".join(map(os.fsencode, words))[: end - start - 1]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(text.ljust(end - start, b"\0"))


def unbuffer_c_output() -> None:
    """As `python -u` does, so that nothing that a library prints is lost if the rank is killed."""
    if IS_POSIX:
        libc, name = ctypes.CDLL(None), "stdout" if sys.platform == "linux" else "__stdoutp"
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, name), None, _IONBF, ctypes.c_size_t(0))


def send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def send_to_group(pid: int, number: int) -> bool:
    """Signal a rank and what it has started, such as its DataLoader workers."""
    if IS_POSIX:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)
            return True
    return False


def _members(sessions: Collection[int]) -> list[int]:
    """A container's first process may never collect the dead, so they do not count."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            if os.getsid(int(name)) in sessions and _is_alive(name):
                found.append(int(name))
    return found


def _is_alive(pid: str) -> bool:
    """Its memory is freed only with its last thread, which may outlast the main one."""
    tasks = os.listdir(f"/proc/{pid}/task")
    return any(task_state(f"{pid}/task/{task}") not in ("", "Z") for task in tasks)


def session_is_running(pid: int) -> bool:
    """Tell whether a rank, or anything that it has started, still runs."""
    return bool(_members([pid])) if sys.platform == "linux" else send_to_group(pid, 0)


def kill_sessions(pids: Collection[int]) -> None:
    """Kill these ranks and all that they have started, and wait until that is gone."""

    def are_gone(*, spares_trackers: bool) -> bool:
        members = _members(pids)
        for pid in members:
            # That of `multiprocessing` removes the others' shared memory, and then ends by itself.
            if not (spares_trackers and "resource_tracker" in read_proc(f"{pid}/cmdline")):
                send(pid, KILL)
        return not members

    if sys.platform != "linux":
        for pid in pids:
            (send_to_group if IS_POSIX else send)(pid, KILL)
    elif pids and not poll(lambda: are_gone(spares_trackers=True), _TIME_FOR_TRACKERS):
        poll(lambda: are_gone(spares_trackers=False), _TIME_TO_DIE)


def occupy_standard_descriptors() -> None:
    """If one is closed, a pipe or socket of ours would get its number and be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        if descriptor >= 0:
            os.close(descriptor)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
