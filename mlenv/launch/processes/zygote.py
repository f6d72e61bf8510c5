"""A private process that imports torch once, runs nothing, and forks what each job needs."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, cast

from mlenv.core.process import after_fork
from mlenv.core.threads import say
from mlenv.errors import ConfigError
from mlenv.launch.processes import preloading, starting, system
from mlenv.launch.processes.import_variables import is_read_on_import
from mlenv.launch.processes.preloading import Preload
from mlenv.launch.processes.supervisor import Supervisor

# Read when Python or a GPU's driver loads. Like torch's, a change to one calls for a new zygote.
_NAMES_READ_AT_START = ("LANG", "LANGUAGE", "TZ", "TZDIR", "TMP", "TMPDIR", "TEMP")
_PREFIXES_READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LC_"),
    *("CUDA_", "HIP_", "ROCR_", "HSA_", "ZE_"),
)
_REQUEST_SIZE = 4096  # a path, padded so that requests stay apart on a stream
_MOST_DESCRIPTORS = 6
_TIME_TO_IMPORT = 600


class Request(starting.Role, Protocol):
    """A role whose descriptors get other numbers on their way to the zygote."""

    @property
    def extra(self) -> Sequence[int]:
        """Its descriptors beside the standard ones; -1 for a last one that it lacks."""

    def with_extra(self, descriptors: list[int]) -> Request: ...


@dataclass(frozen=True)
class Zygote:
    descriptor: int  # of the socket on which requests come
    preload: Preload | None
    caller: int

    def run(self) -> None:
        system.hold_signals(True)
        gc.disable()
        problem = self._import(self.preload) if self.preload else ""
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps its children
        requests = socket.socket(fileno=self.descriptor)
        os.register_at_fork(after_in_child=requests.close)
        while True:
            path, descriptors, _, _ = socket.recv_fds(requests, _REQUEST_SIZE, _MOST_DESCRIPTORS)
            if not path:
                os._exit(0)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            with contextlib.suppress(FileNotFoundError):  # the caller has given up
                role = cast(Request, starting.take(os.fsdecode(path.rstrip(b"\0"))))
                role = role.with_extra(descriptors[3:])
                if isinstance(role, Supervisor):
                    reason = preloading.why_not_fork(rank.environ for rank in role.job.ranks)
                    role = replace(role, why_not_fork=reason, problem=problem)
                starting.start(role, descriptors[:3], fork=True)
            system.close_all(descriptors)

    def _import(self, preload: Preload) -> str:
        """Return what is wrong with the user's modules, if anything."""
        end = time.monotonic() + _TIME_TO_IMPORT

        def check(*_: object) -> None:
            if time.monotonic() > end:
                say(f"mlenv: importing torch took over {_TIME_TO_IMPORT} s.")
            if time.monotonic() > end or os.getppid() != self.caller:
                os._exit(1)

        signal.signal(signal.SIGALRM, check)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            preloading.load(preload)
        except ConfigError as error:
            return str(error)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return ""


class _Handle(NamedTuple):
    settings: object  # all that the zygote fixes for its ranks
    requests: socket.socket
    process: starting.Child


_zygotes: list[_Handle] = []  # the last one serves; the others finish what they were asked
_lock = threading.Lock()


def warm_up(environ: dict[str, str], preload: Preload | None, *, fork: bool = False) -> _Handle:
    """Return a zygote that fits `environ`, without waiting for it to be ready.

    With `fork`, a script's ranks leave through the caller's frames: see `ScriptExit`.
    """
    variables = {name: text for name, text in environ.items() if _is_fixed_by_zygote(name)}
    settings = variables, preload, system.inherited_traits()
    if _zygotes and _zygotes[-1].settings == settings and not _zygotes[-1].process.has_ended():
        return _zygotes[-1]
    for old in _zygotes:
        old.requests.close()
    _zygotes[:] = [old for old in _zygotes if not old.process.has_ended()]

    ours, theirs = (end.detach() for end in socket.socketpair())
    nothing = os.open(os.devnull, os.O_RDWR)
    starting.private.add(ours)
    role = Zygote(theirs, preload, os.getpid())
    os.set_blocking(theirs, True)  # whatever the program's default timeout
    process = starting.start(role, (nothing, nothing, 2), fork=fork, keep=[theirs], environ=environ)
    starting.private.discard(ours)
    system.close_all((theirs, nothing))
    _zygotes.append(_Handle(settings, socket.socket(fileno=ours), process))
    return _zygotes[-1]


def _is_fixed_by_zygote(variable: str) -> bool:
    if variable in _NAMES_READ_AT_START or variable.startswith(_PREFIXES_READ_AT_START):
        return True
    return is_read_on_import(variable)


def request(
    role: Request,
    standard: Sequence[int],
    environ: dict[str, str],
    preload: Preload | None,
    directory: str | None = None,
) -> str:
    """Have a zygote fork a process for `role`. Return a file; removing it withdraws that."""
    file = starting.store(role, directory)
    path = os.fsencode(file).ljust(_REQUEST_SIZE, b"\0")
    descriptors = [descriptor for descriptor in (*standard, *role.extra) if descriptor >= 0]
    with _lock:
        socket.send_fds(warm_up(environ, preload).requests, [path], descriptors)
    return file


@atexit.register
def end_all() -> None:
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.kill()


@after_fork
def _forget_all() -> None:
    """A forked child must not keep its parent's zygote alive, or end it."""
    global _lock
    _lock = threading.Lock()
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.has_ended()  # true here, or `subprocess` would warn of a lost child
    _zygotes.clear()
