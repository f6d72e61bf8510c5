"""What differs between operating systems in starting and ending a process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

IS_POSIX = os.name == "posix"
# macOS's system libraries do not survive a fork.
CAN_FORK_SAFELY = IS_POSIX and sys.platform != "darwin"
PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
ENDING = [number for number in PASSED_ON if not number.name.startswith("SIGUSR")]
# Asks a rank for its stack. Ignored by default, so it cannot kill one that is still starting.
STACK_SIGNAL = getattr(signal, "SIGURG", None)
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_TIME_FOR_THREADS = 0.5


def python_command(module: str, *arguments: object) -> list[str]:
    """Return a command that runs `module.main(*arguments)` in an interpreter like this one."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # mlenv may be importable only through a sys.path that the program has changed.
    path = [entry for entry in sys.path if isinstance(entry, str)]
    code = f"import sys; sys.path[:] = {path!r}; from {module} import main; main(*{arguments!r})"
    return [sys.executable, *flags, "-c", code]


def fork(child: Callable[[], object]) -> int:
    """Run `child` in a new process and session, and return its id."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setsid()
        child()
        status = 0
    except BaseException:
        import traceback

        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def hold_signals(hold: bool) -> None:
    """Schedulers signal every process of a job. Only the caller and the ranks should react."""
    if IS_POSIX:
        how = signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK
        signal.pthread_sigmask(how, [*PASSED_ON, signal.SIGTSTP])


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
    with contextlib.suppress(OSError):  # `os.umask()` reads by writing, under other threads' feet
        lines = Path("/proc/thread-self/status").read_bytes().splitlines()
        traits += (line for line in lines if line.startswith((b"Umask", b"Cpus_allowed")))
    return tuple(traits)


def _status(path: Path) -> list[bytes]:
    """Return a task's state, parent and process group; nothing if it is gone."""
    try:
        return (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
    except OSError:
        return []


def wait_for_native_threads() -> None:
    """Leave the GIL to the threads of C libraries until all of them sleep."""
    ours = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    tasks = [task for task in Path("/proc/self/task").glob("*") if int(task.name) not in ours]
    end, quiet_rounds = time.monotonic() + _TIME_FOR_THREADS, 0
    while tasks and quiet_rounds < 2 and time.monotonic() < end:
        time.sleep(0.001)
        is_busy = any(_status(task)[:1] in ([b"R"], [b"D"]) for task in tasks)
        quiet_rounds = 0 if is_busy else quiet_rounds + 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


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


def group_is_running(pid: int) -> bool:
    """A container's first process may never collect the dead, who still count for a signal."""
    if not send_to_group(pid, 0):
        return False
    statuses = list(filter(None, map(_status, Path("/proc").glob("[0-9]*"))))
    return not statuses or any(state != b"Z" and int(group) == pid for state, _, group in statuses)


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
