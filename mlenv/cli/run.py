"""`mlenv run`: its command line. The work is in `mlenv.launch.agent`."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Sequence

from mlenv.launch.flags import BY_NAME, FLAGS, Flags

_EXAMPLES = """\
examples:
  mlenv run train.py --lr 0.1          a rank for each GPU
  mlenv run -n 4 -m package.train      four ranks of a module
  srun mlenv run train.py              one task on each node of a Slurm job
  mlenv run --max-restarts 3 train.py  go on after a crash or a stall
  mlenv run --nnodes 2 --node-rank 0 --master-addr node01 train.py
                                       on node01, and with --node-rank 1 on the other

torchrun's flags also take _ for -, any clear abbreviation, and PET_* variables."""


def add_parser(add: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add(
        "run",
        help="start a script's ranks on this node",
        usage="mlenv run [flags] (script.py | -m module | --no-python program) [args]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag in BY_NAME.values():
        names = [f"-{flag.short}"] * bool(flag.short) + [f"--{flag.name}"]
        if flag.value:
            parser.add_argument(
                *names,
                dest=flag.name,
                action="append",
                metavar=flag.value,
                help=flag.help or argparse.SUPPRESS,
            )
        else:
            parser.add_argument(
                *names,
                dest=flag.name,
                action="append_const",
                const="1",
                help=flag.help or argparse.SUPPRESS,
            )


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our flags and the script's command line, in which argparse would find ours too."""
    ours, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("_", "-")
            word = f"--{name}{equals}{value}"
            meant = [flag for flag in BY_NAME.values() if flag.name.startswith(name) and not equals]
        else:
            meant = [flag for flag in FLAGS if flag.short and flag.short == word[1:].lstrip("m")]
        ours.append(word)
        if rest and meant and meant[0].value:
            ours.append(rest.pop(0))
    return ours, rest


def main(options: argparse.Namespace) -> int:
    from mlenv.launch.agent import run  # the other commands start sooner without it

    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    texts = {name: getattr(options, name) or [] for name in BY_NAME}
    return run(Flags(texts), options.command_line)
