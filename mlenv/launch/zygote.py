"""A private process that imports torch once, runs nothing, and forks a supervisor for each job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import signal
import socket
import subprocess
import threading
import time

from mlenv.errors import ConfigError
from mlenv.launch import preloading, supervisor, system
from mlenv.launch.job import Job, Streams
from mlenv.launch.preloading import Preload

# Read when Python, torch or their libraries load. A change to one calls for a new zygote.
_READ_AT_IMPORT = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "NPY_", "NUMPY_"),
    *("TORCH", "PYTORCH_", "C10_", "GLOG_", "CUDA_", "HIP_", "ROCR_", "HSA_", "ZE_"),
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ", "TMP", "TEMP"),
)
_REQUEST_SIZE = 4096
_TIME_TO_IMPORT = 600


def main(descriptor: int, preload: tuple[tuple[str, ...], ...], caller: int) -> None:
    system.hold_signals(True)
    gc.disable()
    problem = _preload(Preload(*preload), caller)
    may_fork = not preloading.has_started_gpu()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the supervisors
    requests = socket.socket(fileno=descriptor)

    def become_supervisor(directory: str, descriptors: list[int]) -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for received in descriptors:
            os.set_inheritable(received, False)
        streams = (*descriptors, -1)[: len(Streams._fields)]
        supervisor.main(directory, streams, problem=problem, may_fork=may_fork)

    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _REQUEST_SIZE, len(Streams._fields))
        if not request:
            os._exit(0)
        system.fork(functools.partial(become_supervisor, os.fsdecode(request), descriptors))
        system.close_all(descriptors)


def _preload(preload: Preload, caller: int) -> str:
    """Return what is wrong with the user's modules, if anything."""
    end = time.monotonic() + _TIME_TO_IMPORT

    def check(*_: object) -> None:
        if time.monotonic() > end:
            os.write(2, f"mlenv: importing torch took over {_TIME_TO_IMPORT} s.\n".encode())
        if time.monotonic() > end or os.getppid() != caller:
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


class _Zygote:
    """The caller's handle on one."""

    def __init__(self, environ: dict[str, str], preload: Preload) -> None:
        self.settings = _settings(environ, preload)
        self.requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                system.python_command(__name__, theirs.fileno(), tuple(preload), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environ,
                start_new_session=True,
            )


def _settings(environ: dict[str, str], preload: Preload) -> object:
    """Return all that a zygote fixes for its ranks."""
    variables = {
        name: text
        for name, text in environ.items()
        if name.startswith(_READ_AT_IMPORT) and not name.startswith("TORCHELASTIC_")
    }
    return variables, preload, system.inherited_traits()


_zygotes: list[_Zygote] = []  # the last one serves; the others finish what they were asked
_lock = threading.RLock()


def warm_up(environ: dict[str, str], preload: Preload) -> _Zygote:
    """Return a zygote that fits `environ`, without waiting for it to be ready."""
    with _lock:
        current = _zygotes[-1] if _zygotes else None
        settings = _settings(environ, preload)
        if current and current.settings == settings and current.process.poll() is None:
            return current
        if current:
            current.requests.close()
        _zygotes[:] = [old for old in _zygotes if old.process.poll() is None]
        _zygotes.append(_Zygote(environ, preload))
        return _zygotes[-1]


def start_supervisor(job: Job, directory: str, streams: Streams) -> None:
    descriptors = [descriptor for descriptor in streams if descriptor >= 0]
    with _lock:
        zygote = warm_up(job.environs[0], job.preload)
        socket.send_fds(zygote.requests, [os.fsencode(directory)], descriptors)


@atexit.register
def _end_all() -> None:
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            zygote.process.wait(5)


def _forget_all() -> None:
    """A forked child must not keep its parent's zygote alive, or end it."""
    global _lock
    _lock = threading.RLock()
    for zygote in _zygotes:
        zygote.requests.close()
        zygote.process.returncode = 0
    _zygotes.clear()


if system.IS_POSIX:
    os.register_at_fork(after_in_child=_forget_all)
