"""`mlenv run`."""

from __future__ import annotations

import functools
import os
import signal
import sys
import warnings
from argparse import Namespace

from mlenv.core.fields import Field
from mlenv.core.parsers import parse_count, parse_seconds
from mlenv.errors import ConfigError, MlenvError, warn
from mlenv.launch import nodes, placement, reports, signals, system, zygote
from mlenv.launch import plan as target
from mlenv.launch import work as tasks
from mlenv.launch.caller import START_METHODS, choose_start_method, launch
from mlenv.launch.console import Console
from mlenv.launch.environment import World, rank_environs
from mlenv.launch.flags import BadValue, Flags, Given
from mlenv.launch.job import Folder, Job, Outcome, Work, new_folder
from mlenv.launch.outputs import Outputs
from mlenv.launch.preloading import COMPILER, Preload
from mlenv.launch.spawning import visible_gpus
from mlenv.launch.unsupported import refuse_unsupported
from mlenv.registry.current import current

_THREADS: Field[str] = Field("threads", "OMP_NUM_THREADS", str)
_DEVICES = ("auto", "cpu", "gpu", "xpu")
_SHUTDOWN_TIMEOUT = 30.0  # as under torchrun


def main(options: Namespace) -> int:
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    system.occupy_standard_descriptors()
    console = Console()
    try:
        return _run(Flags(options), options.command_line, console)
    except MlenvError as error:
        console.say(str(error))
        return 2 if isinstance(error, BadValue) else 1
    except BrokenPipeError:
        return 128 + getattr(signal, "SIGPIPE", 13)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(flags: Flags, command: list[str], console: Console) -> int:
    refuse_unsupported(flags)
    work = target.choose_work(flags, command)
    path = target.path_for(work) if isinstance(work, tasks.Script) else sys.path
    method, shutdown_timeout = _start_method(flags, work), _shutdown_timeout(flags)
    launcher = placement.outer_launcher()
    meeting = placement.settle(flags, launcher)
    promised = launcher.promised_ranks if launcher else None
    wanted = flags.parse("nproc-per-node", _parse_ranks) or (promised and promised.get())
    preload = _preload(flags, work, path, method, is_alone=wanted == 1)

    environ = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ}  # as under torchrun
    if threads := current().setting(_THREADS):
        environ[_THREADS.variable] = threads.text
    for_several = {_THREADS.variable: "1"} | environ
    # The zygote that counts is of use again in the usual case, which is several ranks.
    count = wanted if isinstance(wanted, int) else _count(flags, for_several, method, preload)
    environ = for_several if count > 1 else environ
    outputs = Outputs(flags, count)
    if method == "forkserver":
        zygote.warm_up(environ, preload)  # imports torch while the nodes meet

    with nodes.world_of(meeting, count, environ) as world, new_folder() as folder:
        job = Job(
            rank_environs(environ, world, functools.partial(outputs.variables, folder)),
            method,
            path=path,
            argv=command,
            is_function=False,
            is_program=isinstance(work, tasks.Program),
            shutdown_timeout=shutdown_timeout,
            preload=preload,
            outputs=[outputs.of(*ranks) for ranks in enumerate(world.ranks)],
            terminals=(_terminal(1), _terminal(2)),
            one_destination=os.path.samestat(os.fstat(1), os.fstat(2)),
        )
        outcome = _attend(folder, job, work, world, console)
    status = _conclude(outcome, job, world, console)
    signals.ignore()
    return status


def _attend(folder: Folder, job: Job, work: Work, world: World, console: Console) -> Outcome:
    with launch(folder, job, work, stdin=0 if world.node_rank == 0 else -1) as running:

        def pass_on(number: int) -> None:
            console.is_signalled |= number in system.ENDING
            running.pass_on(number)

        signals.forward(pass_on)
        return running.wait(*(functools.partial(console.write, stream) for stream in (1, 2)))


def _conclude(outcome: Outcome, job: Job, world: World, console: Console) -> int:
    if not outcome.failures:
        return int(console.has_lost_output)
    cause = outcome.failures[0]
    is_hidden = job.output(cause.index).prefixes[1] is None
    details = f"\n{cause.traceback}".rstrip() if is_hidden else ""
    console.say(f"rank {world.ranks[cause.index]} {reports.ending(cause)}{details}")
    return cause.status if cause.status > 0 else 128 - cause.status


def _start_method(flags: Flags, work: Work) -> str:
    given = flags.get("start-method")
    if given and given.text not in START_METHODS:
        raise BadValue(f"{given} is no start method. Use {' or '.join(START_METHODS)}.")
    if given is None and isinstance(work, tasks.Program) and system.CAN_FORK_SAFELY:
        return "fork"  # a program has no use for our torch
    return choose_start_method(given.text if given else None)


def _shutdown_timeout(flags: Flags) -> float:
    given = flags.get("shutdown-timeout") or Given.of_variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if given is None:
        return _SHUTDOWN_TIMEOUT
    return 0.0 if given.text == "0" else given.parse(parse_seconds)


def _preload(flags: Flags, work: Work, path: list[str], method: str, *, is_alone: bool) -> Preload:
    modules = tuple(flags.all("preload"))
    if method == "forkserver" and isinstance(work, tasks.Script):
        has_compiler = not is_alone and target.should_preload_compiler(work, path)
        return Preload((COMPILER,) * has_compiler, modules, tuple(path))
    if modules:
        warn(f"{flags.get('preload')} needs a Python script and the forkserver. Remove the flag.")
    return Preload()


def _parse_ranks(text: str) -> int | str:
    try:
        return text if text in _DEVICES else parse_count(text)
    except ValueError as problem:
        raise ValueError(f"{problem}, or gpu, cpu or auto") from None


def _count(flags: Flags, environ: dict[str, str], method: str, preload: Preload) -> int:
    given = flags.get("nproc-per-node")
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = 0 if given and given.text == "cpu" else visible_gpus(environ, method, preload)
    if gpus or given is None:
        return max(1, gpus)
    if given.text in ("auto", "cpu"):
        return cpus or 1
    problem = f"{given} asks for a rank on each GPU, but torch sees none. Give a number"
    if not given.is_variable:
        raise ConfigError(f"{problem}.")
    warn(f"{problem}; starting one rank.")
    return 1


def _terminal(descriptor: int) -> os.terminal_size | None:
    return os.get_terminal_size(descriptor) if os.isatty(descriptor) else None
