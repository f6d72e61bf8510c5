"""What a field is, the text that it accepts, and mlenv's own fields.

A parser raises `ValueError` with the second half of a sentence: what is wrong, then the fix.
"""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any, Final, Generic, TypeVar

from mlenv.errors import NotSetError

LOOPBACK = "127.0.0.1"
LONGEST_WAIT = 10 * 365 * 86400.0  # longer ones overflow the clocks of threads and of torch
_LARGEST_INT = 2**31 - 1  # torch keeps ranks in a C int


def is_digits(text: str) -> bool:
    """Tell whether `text` is a plain decimal number. `int()` also takes `1_0` and `+1`."""
    return text.isascii() and text.isdigit() and len(text) < 20


def _number_between(text: str, lowest: int, highest: int = _LARGEST_INT) -> int:
    if is_digits(text) and lowest <= int(text) <= highest:
        return int(text)
    problem = "is out of range" if is_digits(text.removeprefix("-")) else "is not a whole number"
    if highest == _LARGEST_INT and not is_digits(text):
        raise ValueError(f"{problem}. Use a number from {lowest} up")
    raise ValueError(f"{problem}. Use a number from {lowest} to {highest}")


def parse_index(text: str) -> int:
    return _number_between(text, 0)


def parse_count(text: str) -> int:
    return _number_between(text, 1)


def parse_switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("is not a switch. Use 1, true, yes or on, or 0, false, no or off")


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise ValueError("is not a time. Use a positive number of seconds")
    return min(seconds, LONGEST_WAIT)


def parse_seconds_or_zero(text: str) -> float:
    digits = text.replace(".", "", 1)
    if set(digits) == {"0"}:
        return 0.0
    return parse_seconds(text)


def parse_port(text: str) -> int:
    if text.startswith(("tcp://", "udp://", "sctp://")):
        raise ValueError(
            "is no port: a Kubernetes Service named 'master' injected it. Set MASTER_PORT to a "
            "number in the pod spec, rename the Service, or set enableServiceLinks: false"
        )
    return _number_between(text, 1, 65535)


NUMBER_PARSERS = (parse_index, parse_count, parse_port)  # a setter takes an int for these fields


def _is_name(text: str) -> bool:
    return bool(text) and all(character.isalnum() or character in ".-_" for character in text)


def _is_ipv6(text: str) -> bool:
    if ":" not in text or "/" in text:
        return False
    import ipaddress

    try:
        interface = ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False
    # `ipaddress` takes any text for the interface, a second address included.
    return interface is None or _is_name(interface)


def parse_host(text: str) -> str:
    """Return a host name or an address; an IPv6 address loses its brackets."""
    if _is_name(text):
        return text
    has_brackets = text.startswith("[") and text.endswith("]")
    address = text[1:-1] if has_brackets else text
    if _is_ipv6(address):
        return address
    raise ValueError(
        "is not a host. Use one host name or IP address, such as node01, 10.0.0.1 or ::1, "
        "with no scheme; the port goes in MASTER_PORT"
    )


def split_tcp_url(url: str) -> tuple[str, int]:
    """Return the host and the port of `tcp://HOST:PORT`."""
    address, _, _query = url.removeprefix("tcp://").partition("?")
    host, _, port = address.rstrip("/").rpartition(":")
    try:
        return parse_host(host), parse_port(port)
    except ValueError:
        raise ValueError("lacks a valid host or port. Use tcp://HOST:PORT") from None


def parse_init_method(text: str) -> str:
    """Accept any scheme, since a program can register its own with torch."""
    scheme, separator, rest = text.partition("://")
    has_scheme = bool(separator) and scheme[:1].isalpha() and " " not in scheme
    lacks_path = scheme == "file" and not rest
    if not has_scheme or lacks_path or not text.isprintable():
        raise ValueError("is not an init method. Use env://, tcp://HOST:PORT or file:///PATH")
    if scheme == "tcp":
        split_tcp_url(text)  # which raises if it is malformed
    return text


def is_loopback(host: str) -> bool:
    """Tell from the text alone whether `host` can only ever mean this machine."""
    host = host.lower().removeprefix("::ffff:")
    if host.startswith("127.") and is_digits(host.replace(".", "")):
        return True
    names = ("localhost", "localhost.localdomain", "ip6-localhost")
    return host.rstrip(".") in names or host in ("::1", "0:0:0:0:0:0:0:1", "0.0.0.0", "::")


T = TypeVar("T")


class Field(Generic[T]):
    """Something that has a value of type `T`, and the variable that holds it as text.

    Attributes:
        name: as in the getter and in `Topology`.
        variable: the environment variable.
        parse: turns the variable's text into the value.
        default: the value for a lone process; `...` if there is none.
        if_unset: how the error goes on if there is neither a value nor a default.
        secret: whether the value must never be shown.
    """

    def __init__(
        self,
        name: str,
        variable: str,
        parse: Callable[[str], T],
        *,
        default: T | EllipsisType = ...,
        if_unset: str = "",
        secret: bool = False,
    ) -> None:
        self.name: Final = name
        self.variable: Final = variable
        self.parse: Final = parse
        self.default: Final = default
        self.if_unset: Final = if_unset
        self.secret: Final = secret

    def not_set(self) -> NotSetError:
        return NotSetError(f"{self.variable} is not set in the environment or .env{self.if_unset}")

    def __repr__(self) -> str:
        return f"<field {self.name}>"


# For tables and loops over fields of several types. No getter's value passes through one.
AnyField = Field[Any]

# The standard variables, as torch and torchrun know them.
RANK = Field("rank", "RANK", parse_index, default=0)
LOCAL_RANK = Field("local_rank", "LOCAL_RANK", parse_index, default=0)
WORLD_SIZE = Field("world_size", "WORLD_SIZE", parse_count, default=1)
LOCAL_WORLD_SIZE = Field("local_world_size", "LOCAL_WORLD_SIZE", parse_count, default=1)
MASTER_ADDR = Field(
    "master_addr",
    "MASTER_ADDR",
    parse_host,
    if_unset=", or by a launcher. Set it to the host of rank 0, or call set_master_addr().",
)
MASTER_PORT = Field(
    "master_port",
    "MASTER_PORT",
    parse_port,
    if_unset=", or by a launcher. Set it to the same free port on every rank, or call "
    "set_master_port().",
)
INIT_METHOD = Field(
    "init_method",
    "INIT_METHOD",
    parse_init_method,
    if_unset=". A lone process needs none; get_init_method_optional() returns None instead.",
)

# Only launchers supply these, each in variables of its own.
NODE_RANK = Field("node_rank", "NODE_RANK", parse_index, default=0)
NUM_NODES = Field("num_nodes", "NUM_NODES", parse_count, default=1)
JOB_ID: Field[str] = Field("job_id", "JOB_ID", str)
RESTART_COUNT = Field("restart_count", "RESTART_COUNT", parse_index)

# The settings of mlenv itself.
LAUNCHER = Field("launcher", "MLENV_LAUNCHER", str.lower)
DOTENV: Field[str] = Field("dotenv", "MLENV_DOTENV", str)
RENDEZVOUS_TIMEOUT = Field("rendezvous_timeout", "MLENV_RENDEZVOUS_TIMEOUT", parse_seconds)
ROLL_CALL = Field("roll_call", "MLENV_ROLL_CALL", parse_switch)
STALL_WARNING = Field("stall_warning", "MLENV_STALL_WARNING", parse_seconds_or_zero)
STALL_LIMIT = Field("stall_limit", "MLENV_STALL_LIMIT", parse_seconds_or_zero)
PROGRESS_LIMIT = Field("progress_limit", "MLENV_PROGRESS_LIMIT", parse_seconds_or_zero)
WATCH = Field("watch", "MLENV_WATCH", parse_switch, default=True)

# Groups of fields
WORLD = (RANK, WORLD_SIZE)
LOCAL = (LOCAL_RANK, LOCAL_WORLD_SIZE)
NODE = (NODE_RANK, NUM_NODES)
IDENTITY = (RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE)  # who the process is
NUMBERS = (*IDENTITY, *NODE)
ENDPOINT: tuple[AnyField, ...] = (MASTER_ADDR, MASTER_PORT, INIT_METHOD)  # where the ranks meet
# Each has a setter, and is read from the environment and `.env`. Under a launcher, `.env` has no
# say on IDENTITY, and under one that sets every variable, none at all.
STANDARD: tuple[AnyField, ...] = (*IDENTITY, *ENDPOINT)
TOPOLOGY: tuple[AnyField, ...] = (*STANDARD, *NODE)  # the attributes of `Topology`
# These are about the job and not the process. So they hold in a batch script, and inside `spawn()`.
JOB: tuple[AnyField, ...] = (JOB_ID, RESTART_COUNT)
SETTINGS: tuple[AnyField, ...] = (
    LAUNCHER,
    DOTENV,
    RENDEZVOUS_TIMEOUT,
    ROLL_CALL,
    STALL_WARNING,
    STALL_LIMIT,
    PROGRESS_LIMIT,
    WATCH,
)

STANDARD_VARIABLES: dict[str, AnyField] = {field.variable: field for field in STANDARD}
