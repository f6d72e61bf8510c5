"""The flags of `mlenv run`: torchrun's, with its spellings and `PET_*` variables, and our own."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlenv.core.fields import T, parse_seconds, parse_seconds_or_zero
from mlenv.errors import ConfigError, warn
from mlenv.launch.processes import system


class Flag(NamedTuple):
    name: str
    metavar: str = ""  # the name of its value in the help; a switch has none
    help: str = ""  # without one, it is not listed
    short: str = ""
    has_variable: bool = True

    @property
    def takes_value(self) -> bool:
        return bool(self.metavar)

    @property
    def variable(self) -> str:
        return f"PET_{self.name.upper().replace('-', '_')}"


FLAGS = (
    Flag("nproc-per-node", "N", "ranks on this node, or gpu, cpu or auto (default: the GPUs)", "n"),
    Flag("module", "", "run a module, as python -m does", "m"),
    Flag("no-python", "", "run a program that is not a Python script"),
    Flag("standalone", "", "use this node alone, whatever started it"),
    Flag("nnodes", "N", "the number of nodes, or MIN:MAX (default: the launcher's, or NNODES)"),
    Flag("node-rank", "I", "this node's number (default: the launcher's, or NODE_RANK)"),
    Flag("master-addr", "HOST", "the address of node 0 (default: MASTER_ADDR, or the launcher's)"),
    Flag("master-port", "PORT", "the port at which the nodes meet"),
    Flag("rdzv-endpoint", "HOST[:PORT]", "another way to give those two"),
    Flag("rdzv-backend", "NAME", "static, or c10d, which numbers the nodes as they come"),
    Flag("rdzv-id", "ID", "the job's name, the same on every node"),
    Flag("rdzv-conf", "KEY=VALUE,...", "the rendezvous' settings, such as join_timeout or is_host"),
    Flag("local-addr", "HOST", "the address at which the other nodes reach this one"),
    Flag("exit-barrier-timeout", "SECONDS", "how long a node waits for the others (default: 300)"),
    Flag("max-restarts", "N", "start all ranks again after a failure, up to N times (default: 0)"),
    Flag(
        "stall-warning",
        "SECONDS",
        "report a rank that keeps the others waiting this long (default: 120; 0 for never)",
        has_variable=False,
    ),
    Flag(
        "stall-limit",
        "SECONDS",
        "end the ranks when one has kept the others waiting this long",
        has_variable=False,
    ),
    Flag(
        "progress-limit",
        "SECONDS",
        "end the ranks when none has made progress for this long",
        has_variable=False,
    ),
    Flag("env-file", "PATH", "export every key of this file; a later one wins", has_variable=False),
    Flag("virtual-local-rank", "", "show each rank only its own GPU, as local rank 0"),
    Flag("prefix", "", "put the rank before each line", has_variable=False),
    Flag("log-dir", "DIR", "also append the ranks' output and the job's events to files there"),
    Flag("local-ranks-filter", "I,J", "show only these local ranks on the console"),
    Flag("tee", "STREAMS", "prefix 1 (stdout), 2 (stderr) or 3 (both) as torchrun does", "t"),
    Flag("redirects", "STREAMS", "keep these streams off the console; 0:1,1:3 is by rank", "r"),
    Flag("log-line-prefix-template", "TEXT", "the prefix of --tee, such as '${hostname}:${rank} '"),
    Flag("role", "NAME", "sets ROLE_NAME, and the prefix of --tee"),
    Flag(
        "shutdown-timeout",
        "SECONDS",
        "the time from SIGTERM to SIGKILL (default: none; 30 after a failure)",
    ),
    Flag(
        "start-method",
        "M",
        "spawn (the default: plain python), forkserver (--preload torch) or fork",
    ),
    Flag(
        "preload",
        "MODULE",
        "import this and torch once, and fork the ranks from there",
        has_variable=False,
    ),
    # Taken where they ask for what mlenv does anyway.
    Flag("monitor-interval", "X"),
    Flag("signals-to-handle", "X"),
    Flag("event-log-handler", "X"),
    Flag("run-path"),
)
TORCHRUN_ONLY = (
    Flag("duplicate-stdout-filters", "X"),
    Flag("duplicate-stderr-filters", "X"),
    Flag("logs-specs", "X", has_variable=False),
    Flag("numa-binding", "X", has_variable=False),
    Flag("print-completion", "X", has_variable=False),
)
# Those of torchrun's agent that ask for a service, each with the value that does not.
_TORCHRUNS_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "0",
    "TORCHELASTIC_TIMER_FILE": "",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "0",
}
BY_NAME = {flag.name: flag for flag in (*FLAGS, *TORCHRUN_ONLY)}
_EXIT_BARRIER_TIMEOUT = 300.0  # as under torchrun


class BadValue(ConfigError):
    """A flag's value is malformed. The command then ends with 2, as argparse's errors do."""


@dataclass(frozen=True)
class Given:
    """A flag's text, from the command line or from a variable. It prints as the user wrote it."""

    text: str
    name: str  # of the flag, with its dashes, or of the variable
    is_variable: bool

    @classmethod
    def of_variable(cls, name: str) -> Given | None:
        text = os.environ.get(name, "").strip()
        return cls(text, name, is_variable=True) if text else None

    def __str__(self) -> str:
        if self.is_variable:
            return f"{self.name}={self.text} (from the environment)"
        if BY_NAME[self.name.removeprefix("--")].takes_value:
            return f"{self.name} {self.text}"
        return self.name

    def parse(self, parse: Callable[[str], T]) -> T:
        """Return the parsed text, or raise `BadValue` with the parser's advice."""
        try:
            return parse(self.text)
        except ValueError as problem:
            origin = f"{self.name} (from the environment)" if self.is_variable else self.name
            raise BadValue(f"{origin}: {self.text!r} {problem}.") from None

    def refuse(self, reason: str) -> None:
        """Raise for a flag. For a variable only warn, since a platform may have set it."""
        if not self.is_variable:
            raise ConfigError(f"{self}: {reason}. Use torchrun for that.")
        warn(f"ignoring {self}: {reason}. Use torchrun for that.")


class Flags:
    """The flags of one command line, and behind each its variable."""

    def __init__(self, texts: Mapping[str, list[str]], *, reads_variables: bool = True) -> None:
        self._texts = texts  # by flag, for each time that it was given
        self._reads_variables = reads_variables

    def without_variables(self) -> Flags:
        """Return only what the user has typed."""
        return Flags(self._texts, reads_variables=False)

    def all(self, name: str) -> list[str]:
        return self._texts[name]

    def get(self, name: str, other_variable: str = "") -> Given | None:
        """Return the flag, else its `PET_*` variable, else `other_variable`.

        An empty text means unset, since launch scripts pass on variables that may be empty.
        """
        if texts := self.all(name):
            text = texts[-1].strip()
            return Given(text, f"--{name}", is_variable=False) if text else None
        if not self._reads_variables:
            return None
        flag = BY_NAME[name]
        given = Given.of_variable(flag.variable) if flag.has_variable else None
        if given and not flag.takes_value and given.text == "0":
            return None  # a switch that is off
        return given or Given.of_variable(other_variable)

    def parse(self, name: str, parse: Callable[[str], T]) -> T | None:
        given = self.get(name)
        return given.parse(parse) if given else None

    def exit_barrier_timeout(self) -> float:
        """Return the seconds for which a node whose ranks have ended waits for the others."""
        given = self.get("exit-barrier-timeout", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")
        return given.parse(parse_seconds_or_zero) if given else _EXIT_BARRIER_TIMEOUT

    def refuse_unsupported(self) -> None:
        """Refuse each use of torchrun's flags that `mlenv run` cannot honour."""
        for flag in TORCHRUN_ONLY:
            if given := self.get(flag.name):
                given.refuse("mlenv run does not have this")

        for variable, off in _TORCHRUNS_VARIABLES.items():
            given = Given.of_variable(variable)
            if given and given.text != off:
                given.refuse("mlenv run does not have this")

        backend = self.get("rdzv-backend")
        if backend and backend.text not in ("static", "c10d"):
            backend.refuse("mlenv run has only static and c10d")

        handler = self.get("event-log-handler")
        if handler and handler.text != "null":
            handler.refuse("mlenv run writes its events only to --log-dir")

        if signals := self.get("signals-to-handle"):
            wanted = {name.strip() for name in signals.text.split(",")}
            passed_on = [system.signal_name(number) for number in system.PASSED_ON]
            if not wanted.issubset(passed_on):
                signals.refuse(f"mlenv run passes on only {', '.join(passed_on)}")

        self.parse("monitor-interval", parse_seconds)  # any is met: a rank's end is seen at once
