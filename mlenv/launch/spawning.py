"""`spawn()`."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from mlenv.core.fields import MASTER_ADDR, MASTER_PORT, WORLD_SIZE
from mlenv.core.parsers import LOOPBACK
from mlenv.errors import ConfigError, SpawnError, call_site, warn
from mlenv.launch import packing, reports, system
from mlenv.launch import work as tasks
from mlenv.launch.caller import Sink, choose_start_method, launch
from mlenv.launch.environment import World, new_run_id, rank_environs, without_identity
from mlenv.launch.job import Folder, Job, Outcome, new_folder
from mlenv.launch.preloading import Preload
from mlenv.launchers.torchrun import PRIVATE_RUN
from mlenv.registry.setters import number, text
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
    """Run `fn(*args, **kwargs)` on initialised ranks of a private world; return their results."""
    call = tasks.Call(fn, args, kwargs or {}, backend)
    return spawn_call(call, nprocs, start_method, LOOPBACK, port, time_limit)


def spawn_call(
    call: tasks.Call,
    nprocs: int | None,
    start_method: str | None,
    host: str,
    port: int | None,
    time_limit: float | timedelta | None,
) -> list[Any]:
    check(call)
    site, method = call_site(), choose_start_method(start_method)
    limit = seconds("time_limit", time_limit)
    host = text(MASTER_ADDR, host, site).get()
    preferred_port = 0 if port is None else number(MASTER_PORT, port, site).get()
    base = without_identity(os.environ)
    system.occupy_standard_descriptors()
    if nprocs is None:
        nprocs = max(1, visible_gpus(base, method))
    nprocs = number(WORLD_SIZE, nprocs, f"nprocs at {site}").get()

    with _listen(host, preferred_port) as listener, contextlib.ExitStack() as stack:
        world = World([nprocs], 0, host, listener.getsockname()[1], new_run_id(PRIVATE_RUN))
        job = Job(rank_environs(base, world), method, time_limit=limit, preload=_preload())
        if not system.IS_POSIX:
            listener.close()  # Windows cannot hand it down
        folder = stack.enter_context(new_folder())
        try:
            running = stack.enter_context(launch(folder, job, call, listener=listener.fileno()))
        except Exception:
            _refuse_unpicklable(call, method)
            raise
        listener.close()
        outcome = running.wait(_sink("stdout"), _sink("stderr"))
        return _results(running.folder, job, outcome)


def _preload() -> Preload:
    return Preload(tuple(name for name in ("pytest", "coverage") if name in sys.modules))


def visible_gpus(
    environ: dict[str, str] | None = None, method: str | None = None, preload: Preload | None = None
) -> int:
    environs = [environ or without_identity(os.environ)]
    job = Job(environs, choose_start_method(method), preload=preload or _preload())
    with new_folder() as folder, launch(folder, job, tasks.count_gpus) as running:
        outcome = running.wait(len, len)
        count: int = _results(running.folder, job, outcome)[0]
        return count


def check(call: tasks.Call) -> None:
    if not callable(call.function):
        problem = f"fn={call.function!r} (from {call_site()}) is not a function. Pass one, uncalled"
    elif not isinstance(call.args, tuple | list):
        problem = f"args={call.args!r} (from {call_site()}) is not a tuple. Write args=(value,)"
    elif not isinstance(call.kwargs, Mapping):
        problem = f"kwargs={call.kwargs!r} (from {call_site()}) is not a mapping. Pass a dict"
    else:
        return
    raise ConfigError(f"{problem}.")


def _refuse_unpicklable(call: tasks.Call, method: str) -> None:
    parts = {"The function": call.function}
    parts |= {f"Argument {position}": item for position, item in enumerate(call.args)}
    parts |= {f"Argument {name!r}": item for name, item in call.kwargs.items()}
    for name, item in parts.items() if method != "fork" else ():
        if reason := packing.why_unpicklable(item):
            raise ConfigError(
                f"{name} (from {call_site()}) cannot be pickled for the ranks: {reason}. "
                "Make that object inside the function."
            ) from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if not port:
            raise ConfigError(
                f"Cannot listen at {host} (from {call_site()}): {error.strerror}. "
                "Use an address of this machine."
            ) from None
        listener = _listen(host, 0)
        warn(f"port {port} is not free, so the ranks meet at {listener.getsockname()[1]}.")
        return listener


def _sink(name: str) -> Sink:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        if (stream := getattr(sys, name)) is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(decoder.decode(data).encode(encoding, "replace").decode(encoding))
            stream.flush()

    return write


def _results(folder: Folder, job: Job, outcome: Outcome) -> list[Any]:
    if outcome.overdue:
        raise SpawnError(reports.overdue(folder, job, outcome.overdue))
    if outcome.failures:
        cause = None
        with contextlib.suppress(Exception):  # not every exception survives pickling
            cause = pickle.loads(outcome.failures[0].exception)
        raise SpawnError(reports.failures(folder, outcome.failures)) from cause
    results = []
    for rank in range(len(job.environs)):
        try:
            results.append(folder.get("result", rank))
        except Exception as error:
            raise SpawnError(
                f"Rank {rank}'s result cannot be unpickled: {error!r}. Return plainer data."
            ) from error
    return results
