"""The zygote: a private process that forks what each job needs, and imports torch at most once.

It does no work of the user's, so it has no thread and no GPU, and is always safe to fork. The
caller sends it the path of a role's file, with descriptors, over a Unix socket. It ends when that
socket closes.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, cast

from mlenv.core.log import debug
from mlenv.core.printing import say
from mlenv.core.process import after_fork
from mlenv.core.waiting import Deadline
from mlenv.errors import ConfigError
from mlenv.launch.processes import preloading, starting, system
from mlenv.launch.processes.preloading import Preload
from mlenv.launch.processes.starting import Role, Streams
from mlenv.launch.processes.store_server import StoreServer
from mlenv.launch.processes.supervisor import Supervisor

_REQUEST_SIZE = 4096  # a path, padded so that requests stay apart on a stream
_MOST_DESCRIPTORS = 8
_TIME_TO_IMPORT = 600
_CHECK_INTERVAL = 0.1  # during the import


class Request(Role, Protocol):
    """A role whose descriptors get other numbers on their way to the zygote."""

    @property
    def descriptors(self) -> Sequence[int]:
        """Those beside the standard ones. The last may be -1, for none."""

    def with_descriptors(self, descriptors: Sequence[int]) -> Request:
        """Return a copy with the new numbers, among which there is no -1."""


# In the zygote


@dataclass(frozen=True)
class Zygote:
    """The role of the zygote."""

    descriptor: int  # of the socket on which requests come
    preload: Preload | None  # None if torch is wanted only for the store
    caller: int  # its process id

    def run(self) -> Role | None:
        system.hold_signals(True)
        gc.disable()
        problem = self._preload()
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps its children
        with socket.socket(fileno=self.descriptor) as requests:  # a fork must close it too
            return self._serve(requests, problem)

    def _preload(self) -> str:
        """Import the modules. Return what is wrong with the user's, if anything."""
        if self.preload is None:
            return ""
        try:
            with self._importing():
                preloading.load(self.preload)
        except ConfigError as error:
            return str(error)
        return ""

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Exit if the block takes too long, or the caller goes meanwhile."""
        deadline = Deadline(_TIME_TO_IMPORT)

        def exit_if_in_vain(*_: object) -> None:
            if deadline.left() < 0:
                say(f"mlenv: importing torch took over {_TIME_TO_IMPORT} s.")
                os._exit(1)
            if os.getppid() != self.caller:
                os._exit(1)

        # A timer, since a process that forks must have no second thread.
        signal.signal(signal.SIGALRM, exit_if_in_vain)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, _CHECK_INTERVAL, _CHECK_INTERVAL)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        debug("the zygote's imports took %.1f s", deadline.elapsed())

    def _serve(self, requests: socket.socket, problem: str) -> Role | None:
        """Fork a child for each request, and return its role there; None if the caller goes."""
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, _REQUEST_SIZE, _MOST_DESCRIPTORS)
            if not message:
                return None
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            role = self._prepare(os.fsdecode(message.rstrip(b"\0")), descriptors[3:], problem)
            if role is not None:
                child = starting.fork(Streams(*descriptors[:3]))
                if child is None:
                    return role
            system.close_all(descriptors)

    def _prepare(self, path: str, descriptors: list[int], problem: str) -> Role | None:
        """Return the role that is asked for, with what this process knows or can do for it."""
        try:
            role = cast(Request, starting.take_role(path))
        except FileNotFoundError:  # the caller has withdrawn it
            return None
        role = role.with_descriptors(descriptors)
        if isinstance(role, Supervisor):
            why_not_fork = preloading.imports.why_not_fork(rank.environ for rank in role.job.ranks)
            return replace(role, why_not_fork=why_not_fork, problem=problem)
        if isinstance(role, StoreServer) and role.shares_import:
            with self._importing():
                preloading.load_for_store()
        return role


# In the caller


class _Settings(NamedTuple):
    """All that a zygote fixes for its ranks. A change to any of it calls for a new one."""

    variables: dict[str, str]
    preload: Preload | None
    traits: tuple[object, ...]

    @classmethod
    def of(cls, environ: dict[str, str], preload: Preload | None) -> _Settings:
        return cls(preloading.read_once(environ), preload, system.inherited_traits())


class _Handle(NamedTuple):
    """A zygote as its caller knows it."""

    settings: _Settings
    requests: socket.socket
    process: starting.Child


_zygotes: list[_Handle] = []  # the last one serves; the others finish what they were asked
_lock = threading.Lock()


def warm_up(environ: dict[str, str], preload: Preload | None, *, fork: bool = False) -> None:
    """See that a zygote for `environ` is on its way, without waiting for it to be ready.

    With `fork`, a new one is a fork of this process. In each rank that it forks, this call then
    ends in `SystemExit`, so it must stand outside any `with` or `finally` that cleans up.
    """
    settings = _Settings.of(environ, preload)
    if _zygotes and _zygotes[-1].settings == settings and not _zygotes[-1].process.has_ended():
        return
    for old in _zygotes:
        old.requests.close()
    _zygotes[:] = [old for old in _zygotes if not old.process.has_ended()]

    ours, theirs = (end.detach() for end in socket.socketpair())
    os.set_blocking(theirs, True)  # whatever the program's default timeout
    starting.close_in_forks(ours)
    nothing = os.open(os.devnull, os.O_RDWR)
    streams = Streams(nothing, nothing, 2)
    role = Zygote(theirs, preload, os.getpid())
    if fork:
        process = starting.fork(streams, keep=[theirs])
        if process is None:
            starting.run(role)
    else:
        process = starting.start_fresh(role, streams, keep=[theirs], environ=environ)
    system.close_all((theirs, nothing))
    starting.release(ours)  # from here on, `_forget_all()` closes it
    _zygotes.append(_Handle(settings, socket.socket(fileno=ours), process))
    debug("started a zygote, pid %d", process.pid)


def request(
    role: Request,
    streams: Streams,
    environ: dict[str, str],
    preload: Preload | None,
    directory: str | None = None,
) -> str:
    """Have a zygote fork a process for `role`. Return a file; removing it withdraws that."""
    file = starting.write_role(role, directory)
    message = os.fsencode(file).ljust(_REQUEST_SIZE, b"\0")
    descriptors = [descriptor for descriptor in (*streams, *role.descriptors) if descriptor >= 0]
    with _lock:
        warm_up(environ, preload)
        socket.send_fds(_zygotes[-1].requests, [message], descriptors)
    return file


@atexit.register
def end_all() -> None:
    """Kill this process's zygotes. The supervisors that they have forked go on."""
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.kill()


@after_fork
def _forget_all() -> None:
    """Let go of the zygotes in a forked child, which must neither keep them alive nor end them."""
    global _lock
    _lock = threading.Lock()
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.has_ended()  # true here, or `subprocess` would warn of a lost child
    _zygotes.clear()
