"""The `mlenv` command. Each part is imported when it is asked for, so that all start soon."""

from __future__ import annotations

import argparse
import functools
import sys
import warnings
from collections.abc import Sequence

from mlenv import __version__
from mlenv.launch.flags import BY_NAME, FLAGS, Flag, Flags

_EXAMPLES = """\
examples:
  mlenv run train.py --lr 0.1          a rank for each GPU
  mlenv run -n 4 -m package.train      four ranks of a module
  srun mlenv run train.py              one task on each node of a Slurm job
  mlenv run --max-restarts 3 train.py  go on after a crash or a stall
  mlenv run --nnodes 2 --node-rank 0 --master-addr node01 train.py
                                       on node01, and with --node-rank 1 on the other

torchrun's flags also take _ for -, any clear abbreviation, and PET_* variables."""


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

    run = commands.add_parser(
        "run",
        help="start a script's ranks on this node",
        usage="mlenv run [flags] (script.py | -m module | --no-python program) [args]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag in BY_NAME.values():
        _add_flag(run, flag)
    return parser


def _add_flag(parser: argparse.ArgumentParser, flag: Flag) -> None:
    """Collect the flag's text for each time that it is given. `Flags` parses them."""
    names = [f"-{flag.short}", f"--{flag.name}"] if flag.short else [f"--{flag.name}"]
    add = functools.partial(
        parser.add_argument, *names, dest=flag.name, default=[], help=flag.help or argparse.SUPPRESS
    )
    if flag.takes_value:
        add(action="append", metavar=flag.metavar)
    else:
        add(action="append_const", const="1")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, by default with this process's arguments, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["run"]:
        return _run(words[1:])
    options = _parser().parse_args(words)
    if options.command == "doctor":
        from mlenv.cli import doctor

        return doctor.main()
    if options.command == "status":
        from mlenv.cli import status

        return status.main(options.job, as_json=options.json)
    from mlenv.cli import show

    return show.main(options.modules, as_json=options.json)


def _run(arguments: Sequence[str]) -> int:
    parser = _parser()
    ours, command = _split(arguments)
    options = parser.parse_args(["run", *ours])
    if not command:
        parser.error("run needs a script, or -m and a module")
    from mlenv.launch import agent

    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"  # no line of ours is of use
    return agent.run(Flags(vars(options)), command)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our flags and the script's command line, in which argparse would find ours too."""
    ours: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        word = _with_dashes(rest.pop(0))
        if word == "--":
            return ours, rest
        ours.append(word)
        if rest and _is_followed_by_value(word):
            ours.append(rest.pop(0))
    if rest[1:2] == ["--"]:
        del rest[1]  # as torchrun does
    return ours, rest


def _with_dashes(word: str) -> str:
    """Return `--log-dir=a_b` for `--log_dir=a_b`."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value


def _is_followed_by_value(word: str) -> bool:
    if word.startswith("--"):
        # Argparse refuses an abbreviation that fits several flags, so the first will do.
        meant = [flag for flag in BY_NAME.values() if f"--{flag.name}".startswith(word)]
    else:
        letter = word[1:].lstrip("m")  # the only short switch, as in `-mn 2`
        meant = [flag for flag in FLAGS if flag.short and flag.short == letter]
    return bool(meant) and meant[0].takes_value
