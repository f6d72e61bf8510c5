"""What the flags of `mlenv run` ask of this node: how many ranks, and how each is started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from mlenv.core.fields import (
    PROGRESS_LIMIT,
    STALL_LIMIT,
    STALL_WARNING,
    WATCH,
    parse_count,
    parse_index,
    parse_seconds_or_zero,
)
from mlenv.detection.base import Source
from mlenv.detection.torchrun import STARTED
from mlenv.errors import ConfigError, warn
from mlenv.launch.attempts import Attempt
from mlenv.launch.command import Command, Kind
from mlenv.launch.env_files import hand_down_found_file, read_env_files
from mlenv.launch.flags import BadValue, Flags, Given
from mlenv.launch.placement import find_placement
from mlenv.launch.placement.outer import outer_launcher
from mlenv.launch.processes import store
from mlenv.launch.processes.caller import START_METHODS, choose_start_method
from mlenv.launch.processes.folder import Folder
from mlenv.launch.processes.layout import Layout
from mlenv.launch.processes.local_job import ERROR_FILE, LocalJob, RankSetup, StartMethod
from mlenv.launch.processes.preloading import COMPILER, Preload
from mlenv.launch.processes.rank_environment import rank_environ, shared_environ
from mlenv.launch.rank_output import RankOutput
from mlenv.registry.current import current

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SHUTDOWN_TIMEOUT = 30.0  # as under torchrun
_WATCH_FLAGS = {
    "stall-warning": STALL_WARNING,
    "stall-limit": STALL_LIMIT,
    "progress-limit": PROGRESS_LIMIT,
}


class Plan:
    """All that follows from the flags, worked out and checked before any node or rank waits.

    Each attempt then gets its `LocalJob` from it.
    """

    def __init__(self, flags: Flags, words: list[str]) -> None:
        flags.refuse_unsupported()
        self._flags = flags
        self.given_command = Command.from_flags(flags, words)
        script = words[0] if self.given_command.kind is Kind.SCRIPT else None
        read_env_files(script, flags.all("env-file"))
        self.is_node_count_given = _is_node_count_given(flags)
        self._command = self.given_command.resolved(flags)
        self.start_method = self._choose_start_method()
        self.max_restarts = flags.parse("max-restarts", parse_index) or 0
        self.exit_barrier_timeout = flags.exit_barrier_timeout()
        given = flags.get("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        self._shutdown_timeout = given.parse(parse_seconds_or_zero) if given else None
        self._watch_variables = _watch_variables(flags)

        outer = outer_launcher()
        self.placement = find_placement(flags, outer)
        stated_count = _stated_rank_count(flags, outer)

        # Both defaults are torchrun's.
        for_one_rank = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | shared_environ()
        for_several = {"OMP_NUM_THREADS": "1"} | for_one_rank
        self._path = self._command.module_path(for_one_rank)
        self.preload = self._choose_preload()
        self.rank_count = stated_count or self._count_devices(for_several)
        self.environ = for_several if self.rank_count > 1 else for_one_rank
        # Where no rank is forked, the zygote that has counted serves on, whatever its variables.
        has_counted = self.start_method == "spawn" and self.preload is not None
        self.zygotes_environ = for_several if has_counted else self.environ
        self._has_store = store.is_wanted(self.environ)

        self._own_gpus = _own_gpus(flags.get("virtual-local-rank"), self.rank_count, self.environ)
        self.output = RankOutput(flags, self.rank_count)

    def serve_store(
        self, layout: Layout, job: LocalJob, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Serve the ranks a new store during the block, if this is the node that does."""
        if layout.node_rank != 0 or not self._has_store:
            return contextlib.nullcontext()
        return store.serving(layout, job, say)

    def job(self, attempt: Attempt, folder: Folder, held: tuple[int, ...]) -> LocalJob:
        """Return this node's part of an attempt. The ranks are owed the signals in `held`."""
        timeout = self._shutdown_timeout
        return LocalJob(
            self._command.work,
            "program" if self._command.kind is Kind.PROGRAM else "script",
            [self._rank(attempt, folder, index) for index in range(self.rank_count)],
            self.start_method,
            self.zygotes_environ,
            self.preload,
            self._command.interpreter,
            shutdown_timeout=_SHUTDOWN_TIMEOUT if timeout is None else timeout,
            waits_for_sender=timeout is None,
            held_signals=held,
            terminals=(_terminal_size(1), _terminal_size(2)),
            one_destination=os.path.samestat(os.fstat(1), os.fstat(2)),
            path=self._path,
        )

    def _rank(self, attempt: Attempt, folder: Folder, local_rank: int) -> RankSetup:
        layout = attempt.layout
        counts = attempt.counts
        rank = layout.ranks[local_rank]
        variables = {
            "ROLE_NAME": self.output.role,
            "TORCHELASTIC_RESTART_COUNT": str(counts.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(counts.max_restarts),
            store.USES_AGENTS_STORE: str(self._has_store),
            ERROR_FILE: self.output.error_file(folder, rank, counts.restarts),
            STARTED: f"{attempt.job_began:.3f}",
            **self._watch_variables,
            **hand_down_found_file(folder),
        }
        if self._own_gpus:
            variables["LOCAL_RANK"] = "0"
            variables[_VISIBLE] = self._own_gpus[local_rank]
        return RankSetup(
            rank_environ(self.environ, layout, local_rank, variables),
            self._command.words_for(local_rank),
            self.output.prefixes(local_rank, rank),
            self.output.log_file(rank),
        )

    def _choose_start_method(self) -> StartMethod:
        given = self._flags.get("start-method")
        preload = self._flags.get("preload")
        if given and given.text not in START_METHODS:
            raise BadValue(f"{given} is no start method. Use {' or '.join(START_METHODS)}.")
        method: StartMethod = "spawn"
        if self._command.kind is not Kind.PROGRAM and (given or preload):
            method = choose_start_method(given.text if given else None)
        if preload and method != "forkserver":
            warn(f"{preload} needs a Python script and the forkserver. Remove the flag.")
        return method

    def _choose_preload(self) -> Preload | None:
        """Return what to import before the ranks are forked; None for not even torch."""
        if self.start_method != "forkserver":
            return None
        modules = tuple(self._flags.all("preload"))
        return Preload((COMPILER,), modules, tuple(self._path), tuple(self._command.words))

    def _count_devices(self, environ: dict[str, str]) -> int:
        """Return the number of ranks, where `-n` is left out or names a kind of device."""
        given = self._flags.get("nproc-per-node")
        name = given.text if given else "gpu"
        if name == "cpu":
            return _cpu_count()
        count = self._ask_torch(None if name in ("gpu", "auto") else name, environ)
        if count:
            return count
        if given is None:
            return 1
        if count is None:
            return given.parse(_parse_rank_count)  # which raises
        if name == "auto":
            return _cpu_count()
        problem = f"{given} asks for a rank on each GPU, but torch sees none. Give a number"
        if not given.is_variable:
            raise ConfigError(f"{problem}.")
        warn(f"{problem}; starting one rank.")
        return 1

    def _ask_torch(self, device_type: str | None, environ: dict[str, str]) -> int | None:
        """Have a zygote count. Its import of torch then serves the ranks, or their store."""
        from mlenv.launch.spawning import count_devices  # which a stated number spares

        preload = self.preload or Preload()
        if self.start_method == "fork":
            return count_devices(device_type, environ, "fork", preload)
        self.preload = preload
        return count_devices(device_type, environ, choose_start_method(None), preload)


def _watch_variables(flags: Flags) -> dict[str, str]:
    """Return the watch's flags as variables, and check the variables that no flag replaces.

    A rank that has never heard of mlenv would have no good way to refuse a bad one.
    """
    variables = {}
    for name, field in _WATCH_FLAGS.items():
        if given := flags.get(name):
            given.parse(field.parse)
            variables[field.variable] = given.text
        elif setting := current().setting(field):
            setting.get()
    if setting_of_watch := current().setting(WATCH):
        setting_of_watch.get()
    return variables


def _is_node_count_given(flags: Flags) -> bool:
    """Tell whether `--nnodes` says that the nodes are one job. A 1 is a platform's leftover."""
    given = flags.get("nnodes")
    return given is not None and given.text != "1"


def _stated_rank_count(flags: Flags, outer: Source | None) -> int | None:
    """Return the number of ranks that the flag or the platform gives; None if it needs counting."""
    given = flags.get("nproc-per-node")
    if given is None:
        return outer.promised_ranks.get() if outer and outer.promised_ranks else None
    if given.text.isidentifier():  # such as `gpu`, or a device plugin's name
        return None
    return given.parse(_parse_rank_count)


def _parse_rank_count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as problem:
        raise ValueError(f"{problem}, or gpu, cpu, auto or a device plugin's name") from None


def _cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):  # only Linux has it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _own_gpus(virtual_local_rank: Given | None, count: int, environ: dict[str, str]) -> list[str]:
    """Return the only GPU that each rank is shown; nothing if each is shown all."""
    if virtual_local_rank is None:
        return []
    if _VISIBLE not in environ:
        return [str(index) for index in range(count)]
    gpus = [name.strip() for name in environ[_VISIBLE].split(",")]
    if len(gpus) < count:
        raise ConfigError(
            f"{virtual_local_rank} gives each of {count} ranks a GPU of its own, but {_VISIBLE} is "
            f"{environ[_VISIBLE]!r}. Start fewer ranks, or list more GPUs."
        )
    return gpus


def _terminal_size(descriptor: int) -> os.terminal_size | None:
    return os.get_terminal_size(descriptor) if os.isatty(descriptor) else None
