"""What a field is, and mlenv's own fields."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any, Final, Generic, TypeVar

from mlenv.core.parsers import (
    parse_count,
    parse_host,
    parse_index,
    parse_init_method,
    parse_port,
    parse_seconds,
    parse_seconds_or_zero,
    parse_switch,
)
from mlenv.errors import NotSetError

T = TypeVar("T")


class Field(Generic[T]):
    """Something that has a value of type `T`, and the variable that holds it as text."""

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
        self.default: Final = default  # `...` if there is none
        self.if_unset: Final = if_unset  # what the error then says
        self.secret: Final = secret

    def not_set(self) -> NotSetError:
        return NotSetError(f"{self.variable} is not set in the environment or .env{self.if_unset}")

    def __repr__(self) -> str:
        return f"<field {self.name}>"


# For tables and loops over fields of several types. No getter's value passes through one.
AnyField = Field[Any]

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

LAUNCHER = Field("launcher", "MLENV_LAUNCHER", str.lower)
DOTENV: Field[str] = Field("dotenv", "MLENV_DOTENV", str)
RENDEZVOUS_TIMEOUT = Field("rendezvous_timeout", "MLENV_RENDEZVOUS_TIMEOUT", parse_seconds)
ROLL_CALL = Field("roll_call", "MLENV_ROLL_CALL", parse_switch)
STALL_WARNING = Field("stall_warning", "MLENV_STALL_WARNING", parse_seconds_or_zero)
STALL_LIMIT = Field("stall_limit", "MLENV_STALL_LIMIT", parse_seconds_or_zero)

WORLD = (RANK, WORLD_SIZE)
LOCAL = (LOCAL_RANK, LOCAL_WORLD_SIZE)
NODE = (NODE_RANK, NUM_NODES)
NUMBERS = (RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, *NODE)
ENDPOINT: tuple[AnyField, ...] = (MASTER_ADDR, MASTER_PORT, INIT_METHOD)
STANDARD: tuple[AnyField, ...] = (RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, *ENDPOINT)
TOPOLOGY: tuple[AnyField, ...] = (*STANDARD, *NODE)
JOB: tuple[AnyField, ...] = (JOB_ID, RESTART_COUNT)
SETTINGS: tuple[AnyField, ...] = (
    LAUNCHER,
    DOTENV,
    RENDEZVOUS_TIMEOUT,
    ROLL_CALL,
    STALL_WARNING,
    STALL_LIMIT,
)

STANDARD_VARIABLES: dict[str, AnyField] = {field.variable: field for field in STANDARD}
