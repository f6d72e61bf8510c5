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
from typing import Any, TypeVar, cast

from mlenv.core.fields import LOOPBACK, MASTER_ADDR, MASTER_PORT, WORLD_SIZE
from mlenv.core.wording import name_ranks
from mlenv.errors import ConfigError, SpawnError, call_site, warn
from mlenv.launch import packing, system
from mlenv.launch.caller import Sink, choose_start_method, launch
from mlenv.launch.job import (
    Failure,
    Folder,
    Layout,
    LocalJob,
    Outcome,
    RankSetup,
    StartMethod,
    new_folder,
    new_run_id,
)
from mlenv.launch.preloading import Preload
from mlenv.launch.rank_environment import rank_environ, without_identity
from mlenv.launch.work import Call, count_gpus, run_stored_call
from mlenv.launchers.torchrun import PRIVATE_RUN
from mlenv.registry.exports import with_shared_keys
from mlenv.registry.setters import number, text
from mlenv.runtime.options import seconds

_Result = TypeVar("_Result")
_OUR_FRAMES = f'\n  File "{os.path.dirname(__file__)}{os.sep}'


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
) -> list[object]:
    check(call)
    site, method = call_site(), choose_start_method(start_method)
    limit = seconds("time_limit", time_limit)
    host = text(MASTER_ADDR, host, site).get()
    preferred_port = 0 if port is None else number(MASTER_PORT, port, site).get()
    base = _base_environ()
    system.occupy_standard_descriptors()
    if nprocs is None:
        nprocs = max(1, visible_gpus(base, method))
    nprocs = number(WORLD_SIZE, nprocs, f"nprocs at {site}").get()

    with _listen(host, preferred_port) as listener, new_folder() as folder:
        layout = Layout([nprocs], 0, host, listener.getsockname()[1], new_run_id(PRIVATE_RUN))
        ranks = [RankSetup(rank_environ(base, layout, n, {}), list(sys.argv)) for n in layout.ranks]
        if method != "fork":
            _store(call, folder)
        work = call if method == "fork" else run_stored_call
        job = LocalJob(work, "function", ranks, method, base, _preload(), time_limit=limit)
        if not system.IS_POSIX:
            listener.close()  # Windows cannot hand it down
        with launch(folder, job, listener=listener.fileno()) as running:
            listener.close()
            outcome = running.wait(_sink("stdout"), _sink("stderr"))
        return _results(folder, job, outcome)


def _base_environ() -> dict[str, str]:
    return with_shared_keys(without_identity(os.environ))


def _preload() -> Preload:
    return Preload(tuple(name for name in ("pytest", "coverage") if name in sys.modules))


def visible_gpus(
    environ: dict[str, str] | None = None,
    method: StartMethod | None = None,
    preload: Preload | None = None,
) -> int:
    environ, method = environ or _base_environ(), choose_start_method(method)
    ranks = [RankSetup(environ, list(sys.argv))]
    job = LocalJob(count_gpus, "function", ranks, method, environ, preload or _preload())
    with new_folder() as folder, launch(folder, job) as running:
        return cast(int, _results(folder, job, running.wait(len, len))[0])


def check(call: Call) -> None:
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
    try:
        folder.put("call", None, call, packing.dump_for_ranks)
    except OSError as error:
        raise SpawnError(
            f"Cannot write to {folder.path}: {error}. Set TMPDIR to a place with room."
        ) from None
    except Exception:
        _refuse_unpicklable(call)
        raise


def _refuse_unpicklable(call: Call) -> None:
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


def _results(folder: Folder, job: LocalJob, outcome: Outcome) -> list[object]:
    if outcome.unfinished:
        raise SpawnError(_overdue(folder, job, outcome.unfinished))
    if outcome.failures:
        cause = None
        with contextlib.suppress(Exception):  # not every exception survives pickling
            cause = pickle.loads(outcome.failures[0].exception)
        raise SpawnError(_failures(folder, outcome.failures)) from cause
    results = []
    for rank in range(len(job.ranks)):
        try:
            results.append(folder.get("result", rank))
        except Exception as error:
            raise SpawnError(
                f"Rank {rank}'s result cannot be unpickled: {error!r}. Return plainer data."
            ) from error
    return results


def _failures(folder: Folder, ordered: list[Failure]) -> str:
    cause, *others = ordered
    parts = [f"Rank {cause.index} {cause.ending()}", cause.traceback or _stack(folder, cause.index)]
    if later := [
        failure
        for failure in others
        if not failure.is_consequence and failure.ending() != cause.ending()
    ]:
        parts.append("\n".join(f"Then rank {f.index} {f.ending()}" for f in later))
    return "\n\n".join(part.strip() for part in parts if part)


def _overdue(folder: Folder, job: LocalJob, running: list[int]) -> str:
    # Rank 0 stays for the others after it has returned.
    late = [index for index in running if not folder.has("result", index)] or running
    parts = [f"time_limit={job.time_limit:g} s has passed, and {name_ranks(late)} did not finish."]
    for index in range(len(job.ranks)):
        stack = _stack(folder, index) or "gave no stack; it may still have been starting."
        parts.append(f"Rank {index}:\n{stack}" if index in late else f"Rank {index} had returned.")
    return "\n\n".join(parts)


def _stack(folder: Folder, index: int) -> str:
    """Return the rank's last stack dump, less the frames that started it."""
    threads = folder.stack(index).split("\n\n")
    return "\n\n".join(text.partition(_OUR_FRAMES)[0] for text in threads)
