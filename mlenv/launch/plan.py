"""What the flags of `mlenv run` ask of this node's ranks: how many, their work and their output."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import socket
import sys
from string import Template

from mlenv.core.fields import parse_count, parse_index, parse_seconds_or_zero
from mlenv.errors import ConfigError, warn
from mlenv.launch import placement
from mlenv.launch.attempts import RestartCounts
from mlenv.launch.flags import BadValue, Flags, Given
from mlenv.launch.processes import store, system, work
from mlenv.launch.processes.caller import START_METHODS, choose_start_method
from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.import_variables import changes_in_script
from mlenv.launch.processes.layout import Layout
from mlenv.launch.processes.local_job import ERROR_FILE, LocalJob, RankSetup, StartMethod, Work
from mlenv.launch.processes.preloading import COMPILER, Preload
from mlenv.launch.processes.rank_environment import rank_environ, shared_environ
from mlenv.launch.spawning import visible_gpus

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DEVICES = ("auto", "cpu", "gpu", "xpu")
_SHUTDOWN_TIMEOUT = 30.0  # as under torchrun
_STREAMS = (1, 2)  # torchrun's bits for stdout and stderr


class Plan:
    def __init__(self, flags: Flags, command: list[str]) -> None:
        flags.refuse_unsupported()
        self._flags = flags
        self._work, self._command = _choose_work(flags, command)
        self._is_program = self._work is work.run_program
        self.start_method = self._start_method()
        self.max_restarts = flags.parse("max-restarts", parse_index) or 0
        timeout = flags.get("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        self._patience = timeout.parse(parse_seconds_or_zero) if timeout else _SHUTDOWN_TIMEOUT
        self._waits_for_sender = timeout is None

        outer = placement.outer_launcher()
        self.placement = placement.settle(flags, outer)
        promised = outer.promised_ranks if outer else None
        wanted = flags.parse("nproc-per-node", _parse_count) or (promised and promised.get())

        environ = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **shared_environ()}  # as under torchrun
        for_several = {"OMP_NUM_THREADS": "1"} | environ
        self._path = _path_for(self._work, command[0], environ)
        self.preload = self._preload(
            environ if wanted == 1 else for_several,
            is_used_once=wanted == 1 and not self.max_restarts,
        )
        # The zygote that counts is of use again in the usual case, which is several ranks.
        self.count = wanted if isinstance(wanted, int) else self._count(for_several)
        self.environ = for_several if self.count > 1 else environ
        self._own_gpus = _own_gpus(flags.get("virtual-local-rank"), self.count, environ)
        self._logs = _Logs(flags, self.count)

    def store(self, layout: Layout) -> contextlib.AbstractContextManager[None]:
        """Serve the ranks a new store during the block, if this is the node that does."""
        if layout.node_rank:
            return contextlib.nullcontext()
        return store.serving(layout, self.start_method, self.environ, self.preload)

    def job(
        self, layout: Layout, counts: RestartCounts, folder: Folder, held: tuple[int, ...]
    ) -> LocalJob:
        return LocalJob(
            self._work,
            "program" if self._is_program else "script",
            [self._rank(layout, counts, folder, index) for index in range(self.count)],
            self.start_method,
            self.environ,
            self.preload,
            shutdown_timeout=self._patience,
            waits_for_sender=self._waits_for_sender,
            held_signals=held,
            terminals=(_terminal(1), _terminal(2)),
            one_destination=os.path.samestat(os.fstat(1), os.fstat(2)),
            path=self._path,
        )

    def _rank(
        self, layout: Layout, counts: RestartCounts, folder: Folder, local_rank: int
    ) -> RankSetup:
        rank, logs = layout.ranks[local_rank], self._logs
        variables = {
            "ROLE_NAME": logs.role,
            "TORCHELASTIC_RESTART_COUNT": str(counts.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(counts.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            ERROR_FILE: logs.error_file(folder, rank, counts.restarts),
        }
        if self._own_gpus:
            variables |= {"LOCAL_RANK": "0", _VISIBLE: self._own_gpus[local_rank]}
        return RankSetup(
            rank_environ(self.environ, layout, local_rank, variables),
            [word.replace("${local_rank}", str(local_rank)) for word in self._command],
            tuple(logs.prefix(stream, local_rank, rank) for stream in _STREAMS),
            logs.create(f"rank-{rank}.log"),
        )

    def _start_method(self) -> StartMethod:
        given = self._flags.get("start-method")
        if given and given.text not in START_METHODS:
            raise BadValue(f"{given} is no start method. Use {' or '.join(START_METHODS)}.")
        if given is None and self._is_program and system.CAN_FORK_SAFELY:
            return "fork"  # a program has no use for our torch
        return choose_start_method(given.text if given else None)

    def _preload(self, environ: dict[str, str], *, is_used_once: bool) -> Preload | None:
        if self.start_method != "forkserver" or self._is_program:
            if given := self._flags.get("preload"):
                warn(f"{given} needs a Python script and the forkserver. Remove the flag.")
            return None
        is_script = self._work is work.run_script
        changes = changes_in_script(self._command[0], environ) if is_script else []
        if any(change.is_above_torch for change in changes):
            return None
        # The compiler imports triton, which cannot read its variables again.
        sets_tritons = any(change.variable.startswith("TRITON_") for change in changes)
        optional = () if is_used_once or sets_tritons else (COMPILER,)
        return Preload(optional, tuple(self._flags.all("preload")), tuple(self._path))

    def _count(self, environ: dict[str, str]) -> int:
        given = self._flags.get("nproc-per-node")
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        is_cpu = given and given.text == "cpu"
        gpus = 0 if is_cpu else visible_gpus(environ, self.start_method, self.preload)
        if gpus or given is None:
            return max(1, gpus)
        if given.text in ("auto", "cpu"):
            return cpus or 1
        problem = f"{given} asks for a rank on each GPU, but torch sees none. Give a number"
        if not given.is_variable:
            raise ConfigError(f"{problem}.")
        warn(f"{problem}; starting one rank.")
        return 1


def _choose_work(flags: Flags, command: list[str]) -> tuple[Work, list[str]]:
    module, program = flags.get("module"), flags.get("no-python")
    if flags.get("run-path"):  # which outranks both under torchrun
        module = program = None
    if module and program:
        raise ConfigError(f"{program} runs a program, and {module} a module. Remove one of them.")
    if not (module or program or os.path.exists(command[0])):
        raise ConfigError(f"there is no file {command[0]!r}. Name a script, or a module with -m.")
    if not program and (python := os.environ.get("PYTHON_EXEC")):  # as under torchrun
        command = [python, "-u", *["-m"] * bool(module), *command]
    elif not program:
        return work.run_module if module else work.run_script, command
    if not shutil.which(command[0]):
        raise ConfigError(
            f"{command[0]!r} (from {program or 'PYTHON_EXEC'}) is no program that can be run. "
            "Check its path and permissions; one in this directory needs ./ in front."
        )
    return work.run_program, command


def _path_for(chosen: Work, target: str, environ: dict[str, str]) -> list[str]:
    """Return the `sys.path` that `python` would give the script."""
    is_safe = getattr(sys.flags, "safe_path", False) or sys.flags.isolated
    libraries = sys.path[0 if is_safe else 1 :]
    added = environ.get("PYTHONPATH", "")
    if added != os.environ.get("PYTHONPATH", "") and not sys.flags.ignore_environment:  # by `.env`
        libraries[:0] = map(os.path.abspath, added.split(os.pathsep))
    if chosen is work.run_script and work.is_bundle(target):
        return [os.path.abspath(target), *libraries]
    if is_safe:
        return libraries
    is_script = chosen is work.run_script
    return [os.path.dirname(os.path.realpath(target)) if is_script else os.getcwd(), *libraries]


def _own_gpus(given: Given | None, count: int, environ: dict[str, str]) -> list[str]:
    if given is None:
        return []
    if _VISIBLE not in environ:
        return [str(index) for index in range(count)]
    gpus = [name.strip() for name in environ[_VISIBLE].split(",")]
    if len(gpus) < count:
        raise ConfigError(
            f"{given} gives each of {count} ranks a GPU of its own, but {_VISIBLE} is "
            f"{environ[_VISIBLE]!r}. Start fewer ranks, or list more GPUs."
        )
    return gpus


def _terminal(descriptor: int) -> os.terminal_size | None:
    return os.get_terminal_size(descriptor) if os.isatty(descriptor) else None


def _parse_count(text: str) -> int | str:
    try:
        return text if text in _DEVICES else parse_count(text)
    except ValueError as problem:
        raise ValueError(f"{problem}, or gpu, cpu or auto") from None


class _Logs:
    """Where each rank's output goes."""

    def __init__(self, flags: Flags, count: int) -> None:
        by_rank = functools.partial(_parse_streams, count=count)
        self._teed = flags.parse("tee", by_rank) or {}
        self._redirected = flags.parse("redirects", by_rank) or {}
        self._shown = flags.parse("local-ranks-filter", _parse_ranks) or set(range(count))
        self._has_prefix = bool(flags.get("prefix"))
        self.role = flags.parse("role", str) or "default"
        # Not through `flags.get()`, which would strip the space at its end.
        forms = flags.all("log-line-prefix-template")[-1:]
        forms.append(os.environ.get("PET_LOG_LINE_PREFIX_TEMPLATE", ""))
        forms.append(os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", ""))
        self._template = Template(next(filter(None, forms), "[${role_name}${local_rank}]:"))
        directory = flags.get("log-dir")
        self._directory = None if directory and directory.text == os.devnull else directory
        if any(self._redirected.values()) and not self._directory:
            warn(f"{flags.get('redirects')} discards that output. Add --log-dir to keep it.")
        if min(self._shown) >= count:
            warn(f"{flags.get('local-ranks-filter')} hides all {count} rank(s). Count from 0.")
        if (given := flags.get("log-line-prefix-template")) and not any(self._teed.values()):
            warn(f"{given} is the prefix of --tee. Add --tee 3.")

    def prefix(self, stream: int, local_rank: int, rank: int) -> bytes | None:
        is_teed = self._teed.get(local_rank, 0) & stream
        is_redirected = self._redirected.get(local_rank, 0) & stream and not is_teed
        if is_redirected or local_rank not in self._shown:
            return None
        if self._has_prefix or not is_teed:
            return b"[rank %d] " % rank if self._has_prefix else b""
        names = {"role_name": self.role, "hostname": socket.gethostname()}
        return os.fsencode(self._template.safe_substitute(names, rank=rank, local_rank=local_rank))

    def error_file(self, folder: Folder, rank: int, restarts: int) -> str:
        """Torch's `@record` writes it, and so does a rank that leaves at the stall limit."""
        directory = os.path.abspath(self._directory.text) if self._directory else folder.path
        restart = f".restart-{restarts}" * bool(restarts)
        path = os.path.join(directory, f"rank-{rank}{restart}.error.json")
        with contextlib.suppress(OSError):
            os.remove(path)  # an earlier run's
        return path

    def create(self, name: str) -> str | None:
        if self._directory is None:
            return None
        path = os.path.abspath(os.path.join(self._directory.text, name))
        try:
            os.makedirs(self._directory.text, exist_ok=True)
            open(path, "ab").close()
        except OSError as error:
            raise ConfigError(
                f"{self._directory}: cannot write {path}: {error.strerror}. Name another directory."
            ) from None
        return path


def _parse_ranks(text: str) -> set[int]:
    try:
        return {parse_index(item.strip()) for item in text.split(",")}
    except ValueError:
        raise ValueError("is not a list of local ranks. Write it as 0 or 0,2") from None


def _parse_streams(text: str, count: int) -> dict[int, int]:
    pairs = text.split(",") if ":" in text else [f"{rank}:{text}" for rank in range(count)]
    with contextlib.suppress(ValueError):
        streams = {int(rank): int(bits) for rank, bits in (pair.split(":") for pair in pairs)}
        if set(streams.values()) <= {0, 1, 2, 3}:
            return streams
    raise ValueError(
        "names no streams. Use 0, 1 (stdout), 2 (stderr), 3 (both), or 0:1,1:3 by rank"
    )
