"""What each rank of `mlenv run` runs: a script, a module or any program."""

from __future__ import annotations

import enum
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from mlenv.errors import ConfigError
from mlenv.launch.flags import Flags
from mlenv.launch.processes import forked_script
from mlenv.launch.processes.local_job import Work


class Kind(enum.Enum):
    SCRIPT = enum.auto()
    MODULE = enum.auto()
    PROGRAM = enum.auto()


_WORK: dict[Kind, Work] = {
    Kind.SCRIPT: forked_script.run_script,
    Kind.MODULE: forked_script.run_module,
}
_PYTHONS_OPTIONS = {Kind.SCRIPT: ("-u",), Kind.MODULE: ("-u", "-m")}  # as under torchrun


@dataclass(frozen=True)
class Command:
    """The words after the flags, and how to take them."""

    kind: Kind
    words: list[str]  # the first names what to run

    @classmethod
    def from_flags(cls, flags: Flags, words: list[str]) -> Command:
        """Return the command as the user has given it."""
        if flags.get("run-path"):  # which outranks the other two under torchrun
            return cls(Kind.SCRIPT, words)
        module = flags.get("module")
        program = flags.get("no-python")
        if module and program:
            raise ConfigError(
                f"{program} runs a program, and {module} a module. Remove one of them."
            )
        if module:
            return cls(Kind.MODULE, words)
        return cls(Kind.PROGRAM if program else Kind.SCRIPT, words)

    def resolved(self, flags: Flags) -> Command:
        """Return what the ranks really run, having checked that it is there.

        As under torchrun, `PYTHON_EXEC` names another interpreter. To us that is a program.
        """
        target = self.words[0]
        if self.kind is Kind.PROGRAM:
            _check_program(target, str(flags.get("no-python")))
            return self
        if self.kind is Kind.SCRIPT and not os.path.exists(target):
            raise ConfigError(f"there is no file {target!r}. Name a script, or a module with -m.")
        python = os.environ.get("PYTHON_EXEC")
        if not python:
            return self
        _check_program(python, "PYTHON_EXEC")
        return Command(Kind.PROGRAM, [python, *_PYTHONS_OPTIONS[self.kind], *self.words])

    @property
    def interpreter(self) -> tuple[str, ...]:
        """What goes before the words on a rank's command line."""
        if self.kind is Kind.PROGRAM:
            return ()
        return (sys.executable, *_PYTHONS_OPTIONS[self.kind])

    @property
    def work(self) -> Work | None:
        """What a forked rank does in place of that command line."""
        return _WORK.get(self.kind)

    def words_for(self, local_rank: int) -> list[str]:
        return [word.replace("${local_rank}", str(local_rank)) for word in self.words]

    def module_path(self, environ: Mapping[str, str]) -> list[str]:
        """Return the `sys.path` that `python` would give this command, with these variables."""
        # Unless it is told to be safe, Python puts one directory in front of the libraries.
        is_safe = getattr(sys.flags, "safe_path", False) or sys.flags.isolated  # from Python 3.11
        libraries = sys.path if is_safe else sys.path[1:]
        libraries = [*_added_by_dotenv(environ), *libraries]

        target = self.words[0]
        if self.kind is Kind.SCRIPT and forked_script.is_bundle(target):
            return [os.path.abspath(target), *libraries]
        if is_safe:
            return libraries
        if self.kind is Kind.SCRIPT:
            return [os.path.dirname(os.path.realpath(target)), *libraries]
        return [os.getcwd(), *libraries]


def _check_program(name: str, source: str) -> None:
    if not shutil.which(name):
        raise ConfigError(
            f"{name!r} (from {source}) is no program that can be run. "
            "Check its path and permissions; one in this directory needs ./ in front."
        )


def _added_by_dotenv(environ: Mapping[str, str]) -> list[str]:
    """Return the directories of a `PYTHONPATH` that this process has not started with."""
    text = environ.get("PYTHONPATH", "")
    if text == os.environ.get("PYTHONPATH", "") or sys.flags.ignore_environment:
        return []
    return [os.path.abspath(directory) for directory in text.split(os.pathsep)]
