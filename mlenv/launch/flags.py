"""The flags of `mlenv run`: torchrun's, with its spellings and `PET_*` variables, and our own."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mlenv.errors import ConfigError, warn

_T = TypeVar("_T")


class Flag(NamedTuple):
    name: str
    value: str = ""  # its name in the help; a switch has none
    help: str = argparse.SUPPRESS
    short: str = ""
    has_variable: bool = True


FLAGS = (
    Flag("nproc-per-node", "N", "ranks on this node, or gpu, cpu or auto (default: the GPUs)", "n"),
    Flag("module", "", "run a module, as python -m does", "m"),
    Flag("no-python", "", "run a program that is not a Python script"),
    Flag("standalone", "", "use this node alone, whatever started it"),
    Flag("nnodes", "N", "the number of nodes (default: the launcher's, or NNODES)"),
    Flag("node-rank", "I", "this node's number (default: the launcher's, or NODE_RANK)"),
    Flag("master-addr", "HOST", "the address of node 0 (default: MASTER_ADDR, or the launcher's)"),
    Flag("master-port", "PORT", "the port at which the nodes meet"),
    Flag("rdzv-endpoint", "HOST[:PORT]", "another way to give those two"),
    Flag("rdzv-backend", "NAME", "static or c10d; with either, each node needs its number"),
    Flag("rdzv-id", "ID", "the job's name, the same on every node"),
    Flag("prefix", "", "put the rank before each line", has_variable=False),
    Flag("log-dir", "DIR", "also append each rank's output to DIR/rank-N.log"),
    Flag("local-ranks-filter", "I,J", "show only these local ranks on the console"),
    Flag("tee", "STREAMS", "prefix 1 (stdout), 2 (stderr) or 3 (both) as torchrun does", "t"),
    Flag("redirects", "STREAMS", "keep these streams off the console; 0:1,1:3 is by rank", "r"),
    Flag("role", "NAME", "sets ROLE_NAME, and the prefix of --tee"),
    Flag("shutdown-timeout", "SECONDS", "the time from SIGTERM to SIGKILL (default: 30)"),
    Flag("start-method", "M", "forkserver (Linux's default), spawn (fresh interpreters) or fork"),
    Flag("preload", "MODULE", "import this once, before the ranks are forked", has_variable=False),
    # Taken where they ask for what mlenv does anyway.
    *(Flag(name, "X") for name in ("max-restarts", "monitor-interval", "signals-to-handle")),
    *(Flag(name, "X") for name in ("rdzv-conf", "event-log-handler")),
    Flag("run-path"),
)
TORCHRUN_ONLY = (
    *(Flag(f"duplicate-{stream}-filters", "X") for stream in ("stdout", "stderr")),
    *(Flag(name, "X", has_variable=False) for name in ("logs-specs", "numa-binding")),
    Flag("local-addr", "X"),
    Flag("virtual-local-rank"),
)
_BY_NAME = {flag.name: flag for flag in (*FLAGS, *TORCHRUN_ONLY)}

_EXAMPLES = """\
examples:
  mlenv run train.py --lr 0.1          a rank for each GPU
  mlenv run -n 4 -m package.train      four ranks of a module
  srun mlenv run train.py              one task on each node of a Slurm job
  mlenv run --nnodes 2 --node-rank 0 --master-addr node01 train.py
                                       on node01, and with --node-rank 1 on the other

torchrun's flags also take _ for -, any clear abbreviation, and PET_* variables.
For restarts and elastic jobs, use torchrun."""


def add_parser(add: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add(
        "run",
        help="start a script's ranks on this node",
        usage="mlenv run [flags] (script.py | -m module | --no-python program) [args]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag in _BY_NAME.values():
        names = [f"-{flag.short}"] * bool(flag.short) + [f"--{flag.name}"]
        if flag.value:
            parser.add_argument(
                *names, dest=flag.name, action="append", metavar=flag.value, help=flag.help
            )
        else:
            parser.add_argument(
                *names, dest=flag.name, action="append_const", const="1", help=flag.help
            )


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our flags and the script's command line, in which argparse would find ours too."""
    ours, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("_", "-")
            word = f"--{name}{equals}{value}"
            meant = [
                flag for flag in _BY_NAME.values() if flag.name.startswith(name) and not equals
            ]
        else:
            meant = [flag for flag in FLAGS if flag.short and flag.short == word[1:].lstrip("m")]
        ours.append(word)
        if rest and meant and meant[0].value:
            ours.append(rest.pop(0))
    return ours, rest


class BadValue(ConfigError):
    """Ends the command with argparse's status."""


class Given(NamedTuple):
    """A flag's text, from the command line or from its variable."""

    text: str
    name: str
    is_variable: bool

    @classmethod
    def of_variable(cls, name: str) -> Given | None:
        text = os.environ.get(name, "").strip()
        return cls(text, name, True) if text else None

    def __str__(self) -> str:
        if self.is_variable:
            return f"{self.name}={self.text} (from the environment)"
        return f"{self.name} {self.text}" if _BY_NAME[self.name[2:]].value else self.name

    def parse(self, parse: Callable[[str], _T]) -> _T:
        try:
            return parse(self.text)
        except ValueError as problem:
            origin = " (from the environment)" * self.is_variable
            raise BadValue(f"{self.name}{origin}: {self.text!r} {problem}.") from None

    def refuse(self, reason: str) -> None:
        """A platform may have set a variable, so that only draws a warning."""
        if not self.is_variable:
            raise ConfigError(f"{self}: {reason}. Use torchrun for that.")
        warn(f"ignoring {self}: {reason}. Use torchrun for that.")


class Flags:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = vars(options)

    def all(self, name: str) -> list[str]:
        return self._options[name] or []

    def get(self, name: str) -> Given | None:
        """Empty means unset, as launch scripts pass empty variables."""
        if texts := self.all(name):
            return Given(texts[-1].strip(), f"--{name}", False) if texts[-1].strip() else None
        flag, variable = _BY_NAME[name], f"PET_{name.upper().replace('-', '_')}"
        given = Given.of_variable(variable) if flag.has_variable else None
        return given if given and (flag.value or given.text != "0") else None

    def parse(self, name: str, parse: Callable[[str], _T]) -> _T | None:
        given = self.get(name)
        return given.parse(parse) if given else None
