"""The `mlenv` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from mlenv import __version__
from mlenv.cli.flags import add_parser, split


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

    status = commands.add_parser("status", help="show where each rank of a running job is")
    status.add_argument("job", nargs="?", help="its id (default: your jobs on this machine)")
    status.add_argument("--json", action="store_true", help="print JSON")

    add_parser(commands.add_parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    words, command_line = list(sys.argv[1:] if arguments is None else arguments), list[str]()
    if words[:1] == ["run"]:
        words[1:], command_line = split(words[1:])
    options = parser.parse_args(words, argparse.Namespace(command_line=command_line))
    if options.command == "run" and not command_line:
        parser.error("run needs a script, or -m and a module")
    status: int = importlib.import_module(f"mlenv.cli.{options.command}").main(options)
    return status
