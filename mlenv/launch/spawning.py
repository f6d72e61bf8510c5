"""`spawn()`."""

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
from mlenv.core.wording import grouped, name_ranks
from mlenv.detection.torchrun import PRIVATE_RUN
from mlenv.errors import ConfigError, SpawnError, call_site, warn
from mlenv.launch.processes import packing, system
from mlenv.launch.processes.caller import Sink, choose_start_method, launch
from mlenv.launch.processes.failure import Failure, Outcome
from mlenv.launch.processes.folder import Folder, new_folder
from mlenv.launch.processes.layout import Layout, new_run_id
from mlenv.launch.processes.local_job import LocalJob, RankSetup, StartMethod
from mlenv.launch.processes.preloading import Preload
from mlenv.launch.processes.rank_environment import rank_environ, without_identity
from mlenv.launch.processes.stacks import RankStack
from mlenv.launch.processes.work import Call, count_gpus, run_stored_call
from mlenv.registry.exports import with_shared_keys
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
    """Run `fn(*args, **kwargs)` on initialised ranks of a private world; return their results.

    Args:
        fn: Any function, also a lambda, a closure or one from a notebook.
        nprocs: The number of ranks. By default one for each visible GPU, or else 1.
        args: Positional arguments, of which each rank gets a copy.
        kwargs: Keyword arguments, likewise.
        backend: The process group's, as for `init()`.
        start_method: "forkserver", which is the default on Linux, "spawn" or "fork".
        port: Where the ranks meet. By default a free one.
        time_limit: Seconds after which the ranks are ended. By default there is none.

    Raises:
        ConfigError: An argument is wrong, or cannot be pickled. No rank was started.
        SpawnError: A rank has failed, or the time is up. The rank's exception is its `__cause__`.

    Example:
        >>> spawn(lambda: get_rank() * 10, 2, backend="gloo")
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
    """Return what a test's ranks would each import, if this process runs tests."""
    modules: list[str] = [name for name in ("pytest", "coverage") if name in sys.modules]
    if "pytest" in modules:
        modules.append("mlenv.testing.running")
    return Preload(tuple(modules))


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
    dump = functools.partial(packing.dump_for_ranks, path=folder.file("call"))
    try:
        folder.put("call", None, call, dump)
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
    assert cause.index is not None
    where = cause.traceback or RankStack.parse(folder.stack(cause.index)).text()
    parts = [f"Rank {cause.index} {cause.ending()}", where]
    if later := [
        failure
        for failure in others
        if not failure.is_consequence and failure.ending() != cause.ending()
    ]:
        parts.append("\n".join(f"Then rank {f.index} {f.ending()}" for f in later))
    return "\n\n".join(part.rstrip() for part in parts if part)


def _overdue(folder: Folder, job: LocalJob, running: list[int]) -> str:
    """Describe the ranks at the time limit. Those that may only wait for the others come last."""
    # Rank 0 stays for the others after it has returned.
    late = [index for index in running if not folder.has("result", index)] or running
    ranks_by_stack = grouped((RankStack.parse(folder.stack(index)), index) for index in late)
    stacks = sorted(ranks_by_stack, key=lambda stack: (not stack.main, stack.is_waiting))

    headline = f"time_limit={job.time_limit:g} s has passed, and {name_ranks(late)} did not finish."
    if stacks[0].main:
        first = name_ranks(ranks_by_stack[stacks[0]]).capitalize()
        headline += f" {first} stood at {stacks[0].place()}."
    parts = [headline]
    for stack in stacks:
        text = stack.text() or "gave no stack; it may still have been starting."
        parts.append(f"{name_ranks(ranks_by_stack[stack]).capitalize()}:\n{text}")
    if returned := set(range(len(job.ranks))).difference(late):
        parts.append(f"{name_ranks(returned).capitalize()} had returned.")
    return "\n\n".join(parts)
