"""The `mlenv` command."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence

from mlenv import __version__
from mlenv.parsers import parse_count


def _count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(f"{text!r} {problem}.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlenv", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mlenv {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    show = commands.add_parser("show", help="print each field, its value and its source")
    show.add_argument("--json", action="store_true", help="print JSON")
    show.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="import this first, for the variables and launchers that it declares",
    )

    commands.add_parser("doctor", help="try a full start-up, under any launcher")

    run = commands.add_parser(
        "run",
        help="start a script's ranks on this node",
        usage="mlenv run [-n N] [--start-method M] [--prefix] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    run.add_argument(
        "-n", dest="nprocs", metavar="N", type=_count, help="ranks (default: the visible GPUs)"
    )
    run.add_argument(
        "--start-method",
        choices=("forkserver", "spawn", "fork"),
        help="spawn starts fresh interpreters; on Linux the default imports torch once and forks",
    )
    run.add_argument("--prefix", action="store_true", help="put the rank before each line")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    run.add_argument("command_line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "run":
        if options.command_line[:1] == ["--"]:
            del options.command_line[0]
        if not options.command_line:
            parser.error("run needs a script, or -m and a module")
    status: int = importlib.import_module(f"mlenv.cli.{options.command}").main(options)
    return status
