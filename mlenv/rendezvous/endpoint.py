"""Where the ranks meet: as the variables say, or as an MPI launcher does when asked."""

from __future__ import annotations

import urllib.parse
from dataclasses import dataclass

from mlenv.core import fields
from mlenv.core.fields import (
    INIT_METHOD,
    LOOPBACK,
    MASTER_ADDR,
    MASTER_PORT,
    RANK,
    WORLD_SIZE,
    AnyField,
)
from mlenv.core.values import Value, Values, known
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.errors import ConfigError, NotSetError, RendezvousError
from mlenv.registry.resolution import DEFAULT, Resolution, check_ranges
from mlenv.rendezvous import pmi, pmix

_answers: dict[str, Values] = {}  # by protocol; each can be asked only once


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    url: str
    origin: str  # the variables behind it, with their sources
    port_variable: str

    def __str__(self) -> str:
        return f"{_join(self.host, self.port)} [{self.origin}]"

    @property
    def use_libuv(self) -> bool | None:
        """Which of torch's two servers the URL asks for, if it says."""
        query = dict(urllib.parse.parse_qsl(self.url.partition("?")[2]))
        return query["use_libuv"] == "1" if "use_libuv" in query else None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def find_endpoint(
    resolution: Resolution, values: Values, timeout: float
) -> tuple[Values, Endpoint | None]:
    """Return the completed values and the TCP endpoint, if the init method has one."""
    values = Values(*values, *_ask_launcher(resolution, values, timeout))
    check_ranges(values)
    if values[WORLD_SIZE].get() == 1:
        return values, None
    values = Values(known(INIT_METHOD, "env://", DEFAULT), *values)
    method = values[INIT_METHOD]
    url = method.get()
    if url.startswith("tcp://"):
        address = fields.split_tcp_url(url)
        return values, Endpoint(*address, url, str(method), "the port in INIT_METHOD")
    if not url.startswith("env://"):
        return values, None
    for field in (MASTER_ADDR, MASTER_PORT):
        if field not in values:
            starter = resolution.starter()
            option = starter and field is MASTER_ADDR and starter.launcher.master_option
            raise NotSetError(
                f"The ranks of {values[WORLD_SIZE]} cannot meet: {field.not_set()}"
                + (f" Add `{option}` to the launcher's arguments." if option else "")
            )
    if _is_derived(values[MASTER_ADDR]) and resolution.on_one_node():
        # At a host's name the store would listen on every interface, and it has no authentication.
        values = Values(*values, known(MASTER_ADDR, LOOPBACK, "a job on one node"))
    host, port = values[MASTER_ADDR], values[MASTER_PORT]
    origin = f"MASTER_ADDR from {_origin(host)}, MASTER_PORT from {_origin(port)}"
    url = f"tcp://{_join(host.get(), port.get())}{url.removeprefix('env://')}"
    return values, Endpoint(host.get(), port.get(), url, origin, "MASTER_PORT")


def _is_derived(address: Value[str]) -> bool:
    """Tell whether mlenv has worked out this host name, as from Slurm's node list."""
    return address.source.startswith("derived from ") and not fields.is_loopback(address.get())


def _origin(value: Value[str] | Value[int]) -> str:
    inherited = value.source == value.field.variable
    return "the environment" if inherited else value.source.removeprefix("derived from ")


def _ask_launcher(resolution: Resolution, values: Values, timeout: float) -> Values:
    starter = resolution.starter()
    if starter is None or starter.protocol is None or resolution.is_alone():
        return Values()
    launcher, protocol = starter.launcher, starter.protocol
    wanted: list[AnyField] = [] if WORLD_SIZE in values else [WORLD_SIZE]
    if INIT_METHOD not in values or values[INIT_METHOD].get().startswith("env://"):
        # Slurm's first node is only a guess at where mpirun put rank 0.
        if resolution.supplier(MASTER_ADDR) is None and not resolution.on_one_node():
            wanted.append(MASTER_ADDR)
        if MASTER_PORT not in values:
            wanted.append(MASTER_PORT)
    if not wanted:
        return Values()

    rank = values[RANK].get()

    def ask() -> Values:
        if protocol not in _answers:
            source = f"asking {launcher.name}"
            answers = (pmi.ask if protocol == "pmi" else pmix.ask)(rank)
            told = [Value(f, f.variable, text, source) for f, text in answers]
            _answers[protocol] = Values(*told)
        return _answers[protocol]

    awaited = f"rank {rank} is waiting for {launcher.name} to name the master"
    if protocol == "pmi":
        awaited += ", which it does once every rank has called init()"
    try:
        return wait_for(ask, Deadline(timeout), lambda: awaited).only(wanted)
    except Overdue:
        raise RendezvousError(
            f"Gave up after {timeout:g} s: {awaited}. To learn which ranks are absent, add "
            f"`{launcher.master_option}` to the launcher's arguments."
        ) from None
    except OSError as error:
        if not (missing := sorted(field.variable for field in wanted if field not in values)):
            return Values()
        fix = f"Add `{launcher.master_option}` to its arguments"
        raise ConfigError(
            f"{launcher.name} sets no {' or '.join(missing)}, and asking it failed ({error}). "
            f"{'Leave out -pmi-port' if WORLD_SIZE in wanted else fix}."
        ) from None
