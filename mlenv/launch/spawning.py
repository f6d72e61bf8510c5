"""`spawn()`: runs a function on the ranks of a private world, and brings their results back."""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import pickle
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

from mlenv.core.fields import LOOPBACK, MASTER_ADDR, MASTER_PORT, WORLD_SIZE
from mlenv.detection.torchrun import PRIVATE_RUN
from mlenv.errors import ConfigError, SpawnError, call_site, warn
from mlenv.launch.env_files import hand_down_found_file
from mlenv.launch.processes import packing, spawn_errors, system
from mlenv.launch.processes.caller import Sink, choose_start_method, launch
from mlenv.launch.processes.failure import Outcome
from mlenv.launch.processes.folder import CALL, RESULT, Folder, new_folder
from mlenv.launch.processes.layout import Layout, new_run_id
from mlenv.launch.processes.local_job import LocalJob, RankSetup, StartMethod, Work
from mlenv.launch.processes.preloading import Preload
from mlenv.launch.processes.rank_environment import rank_environ, without_identity
from mlenv.launch.processes.work import Call, CountDevices, run_stored_call
from mlenv.registry.exports import with_shared_keys
from mlenv.registry.setters import number, text
from mlenv.rendezvous import network
from mlenv.runtime.options import seconds

_Result = TypeVar("_Result")


def spawn(
    fn: Callable[..., _Result],
    nprocs: int | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    start_method: str | None = None,
    port: int | None = None,
    time_limit: float | timedelta | None = None,
) -> list[_Result]:
    """Run `fn(*args, **kwargs)` on initialised ranks of a private world; return their results.

    Each rank is a process on this machine, in which `init()` has been called. What the ranks print
    goes to this process's `sys.stdout` and `sys.stderr`. No `__main__` guard is needed.

    Args:
        fn: Any function, also a lambda, a closure or one from a notebook.
        nprocs: The number of ranks. By default one for each visible GPU, or else 1.
        args: Positional arguments, of which each rank gets a copy.
        kwargs: Keyword arguments, likewise.
        backend: The process group's, as for `init()`.
        start_method: "forkserver", which is the default on Linux, "spawn" or "fork".
        port: Where the ranks meet. By default a free one.
        time_limit: Seconds after which the ranks are ended. By default there is none.

    Returns:
        What `fn` has returned on each rank, in the order of the ranks.

    Raises:
        ConfigError: An argument is wrong, or cannot be pickled. No rank was started.
        SpawnError: A rank has failed, or the time is up. The rank's exception is its `__cause__`.

    Example:
        >>> from mlenv import env
        >>> env.spawn(lambda: env.get_rank() * 10, 2, backend="gloo")
        [0, 10]
    """
    call = Call(fn, args, kwargs or {}, backend)
    results = spawn_call(call, nprocs, start_method, LOOPBACK, port, time_limit)
    return cast(list[_Result], results)


def spawn_call(
    call: Call,
    nprocs: int | None,
    start_method: str | None,
    host: str,
    port: int | None,
    time_limit: float | timedelta | None,
    *,
    shutdown_timeout: float = LocalJob.shutdown_timeout,
) -> list[object]:
    """Do the work of `spawn()`, with ranks that meet at `host`."""
    check(call)
    site = call_site()
    method = choose_start_method(start_method)
    limit = seconds("time_limit", time_limit)
    host = text(MASTER_ADDR, host, site).get()
    preferred_port = 0 if port is None else number(MASTER_PORT, port, site).get()
    base = _base_environ()
    system.occupy_standard_descriptors()
    if nprocs is None:
        nprocs = max(1, visible_gpus(base, method))
    nprocs = number(WORLD_SIZE, nprocs, f"nprocs at {site}").get()

    with _listen(host, preferred_port) as listener, new_folder() as folder:
        port = listener.getsockname()[1]
        layout = Layout([nprocs], 0, host, port, new_run_id(PRIVATE_RUN))
        extra = hand_down_found_file(folder)
        ranks = [
            RankSetup(rank_environ(base, layout, rank, extra), list(sys.argv))
            for rank in layout.ranks
        ]
        work: Work = call  # a fork has it as it is
        if method != "fork":
            _store(call, folder)
            work = run_stored_call
        job = LocalJob(
            work,
            "function",
            ranks,
            method,
            base,
            _preload(),
            time_limit=limit,
            shutdown_timeout=shutdown_timeout,
        )
        if not system.IS_POSIX:
            listener.close()  # Windows cannot hand it down
        with launch(folder, job, listener=listener.fileno()) as running:
            listener.close()  # rank 0 has it now
            outcome = running.wait(_sink("stdout"), _sink("stderr"))
        return _results(folder, job, outcome)


def _base_environ() -> dict[str, str]:
    return with_shared_keys(without_identity(os.environ))


def _preload() -> Preload:
    """Return what the ranks would each import, which is more if this process runs tests."""
    modules = ["mlenv.launch.processes.work"]
    if "pytest" in sys.modules:
        modules.append("mlenv.testing.marked")  # not the plugin, which pytest must import itself
    if "coverage" in sys.modules:
        modules.append("coverage")
    return Preload(tuple(modules))


def visible_gpus(environ: dict[str, str] | None = None, method: StartMethod | None = None) -> int:
    """Count the GPUs that the ranks of `spawn()` would see."""
    method = choose_start_method(method)
    return count_devices(None, environ or _base_environ(), method, _preload()) or 0


def count_devices(
    device_type: str | None, environ: dict[str, str], method: StartMethod, preload: Preload
) -> int | None:
    """Count in another process, since one that has started CUDA cannot be forked.

    Returns:
        How many there are of that type, or else of the machine's accelerator. None if torch has no
        such type.
    """
    ranks = [RankSetup(environ, list(sys.argv))]
    job = LocalJob(CountDevices(device_type), "function", ranks, method, environ, preload)
    with new_folder() as folder, launch(folder, job) as running:
        (count,) = _results(folder, job, running.wait())
    return cast("int | None", count)


def check(call: Call) -> None:
    """Raise `ConfigError` unless `call` has a function, and arguments of the right types."""
    if not callable(call.function):
        problem = f"fn={call.function!r} (from {call_site()}) is not a function. Pass one, uncalled"
    elif not isinstance(call.args, tuple | list):
        problem = f"args={call.args!r} (from {call_site()}) is not a tuple. Write args=(value,)"
    elif not isinstance(call.kwargs, Mapping):
        problem = f"kwargs={call.kwargs!r} (from {call_site()}) is not a mapping. Pass a dict"
    else:
        return
    raise ConfigError(f"{problem}.")


def _store(call: Call, folder: Folder) -> None:
    dump = functools.partial(packing.dump_for_ranks, path=folder.file(CALL))
    try:
        folder.put(CALL, None, call, dump)
    except OSError as error:
        raise SpawnError(
            f"Cannot write to {folder.path}: {error}. Set TMPDIR to a place with room."
        ) from None
    except Exception:
        _refuse_unpicklable(call)
        raise


def _refuse_unpicklable(call: Call) -> None:
    """Raise `ConfigError` for the first part of `call` that cannot be pickled."""
    parts: dict[str, object] = {"The function": call.function}
    parts |= {f"Argument {position}": item for position, item in enumerate(call.args)}
    parts |= {f"Argument {name!r}": item for name, item in call.kwargs.items()}
    for name, item in parts.items():
        if reason := packing.why_unpicklable(item):
            raise ConfigError(
                f"{name} (from {call_site()}) cannot be pickled for the ranks: {reason}. "
                "Make that object inside the function."
            ) from None


def _listen(host: str, port: int) -> socket.socket:
    """Open the socket of the ranks' store: on `port`, or on a free one if that is 0 or taken."""
    if port:
        with contextlib.suppress(OSError):
            return network.listen(host, port)
    try:
        listener = network.listen(host, 0)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen at {host} (from {call_site()}): {error.strerror}. "
            "Use an address of this machine."
        ) from None
    if port:
        warn(f"port {port} is not free, so the ranks meet at {listener.getsockname()[1]}.")
    return listener


def _sink(name: str) -> Sink:
    """Return what writes the ranks' bytes to a stream of `sys`, whichever that is by then."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        stream = getattr(sys, name)
        if stream is None:
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        printable = decoder.decode(data).encode(encoding, "replace").decode(encoding)
        stream.write(printable)
        stream.flush()

    return write


def _results(folder: Folder, job: LocalJob, outcome: Outcome) -> list[object]:
    """Return the ranks' results, or raise `SpawnError`."""
    if outcome.unfinished:
        raise SpawnError(spawn_errors.describe_overdue(folder, job, outcome.unfinished))
    if outcome.failures:
        cause = None
        with contextlib.suppress(Exception):  # not every exception survives pickling
            cause = pickle.loads(outcome.failures[0].exception)
        raise SpawnError(spawn_errors.describe_failures(folder, outcome.failures)) from cause
    results = []
    for rank in range(len(job.ranks)):
        try:
            results.append(folder.get(RESULT, rank))
        except Exception as error:
            raise SpawnError(
                f"Rank {rank}'s result cannot be unpickled: {error!r}. Return plainer data."
            ) from error
    return results
