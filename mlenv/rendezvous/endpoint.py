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
from mlenv.core.log import debug
from mlenv.core.values import Value, Values, known
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.errors import ConfigError, NotSetError, RendezvousError
from mlenv.registry.checks import check_ranges
from mlenv.registry.resolution import DEFAULT, Resolution
from mlenv.rendezvous import pmi, pmix

_answers: dict[str, Values] = {}  # by protocol; each can be asked only once


@dataclass(frozen=True)
class Endpoint:
    """The host and port of the TCP store at which the ranks meet."""

    host: str
    port: int
    url: str  # as torch takes it
    origin: str  # the variables behind it, with their sources
    port_variable: str  # what a user changes for another port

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
    """Return the completed values, and the endpoint if several ranks meet over TCP.

    Raises:
        NotSetError: Nothing names the master's host or port.
        ConfigError: The launcher was asked, and could not answer.
        RendezvousError: It has not answered within `timeout` seconds.
    """
    values = Values(*values, *_ask_launcher(resolution, values, timeout))
    check_ranges(values)
    if values[WORLD_SIZE].get() == 1:
        return values, None
    values = Values(known(INIT_METHOD, "env://", DEFAULT), *values)
    method = values[INIT_METHOD]
    url = method.get()
    if url.startswith("tcp://"):
        host, port = fields.split_tcp_url(url)
        return values, Endpoint(host, port, url, str(method), "the port in INIT_METHOD")
    if not url.startswith("env://"):
        return values, None

    _check_master_is_known(resolution, values)
    address = values[MASTER_ADDR]
    if address.derived_from and not fields.is_loopback(address.get()) and resolution.on_one_node():
        # At a host's name the store would listen on every interface, and it has no authentication.
        values = Values(*values, known(MASTER_ADDR, LOOPBACK, "a job on one node"))
    return values, _from_variables(values[MASTER_ADDR], values[MASTER_PORT], url)


def _check_master_is_known(resolution: Resolution, values: Values) -> None:
    for field in (MASTER_ADDR, MASTER_PORT):
        if field in values:
            continue
        message = f"The ranks of {values[WORLD_SIZE]} cannot meet: {field.not_set()}"
        starter = resolution.starter()
        if field is MASTER_ADDR and starter and starter.launcher.master_option:
            message += f" Add `{starter.launcher.master_option}` to the launcher's arguments."
        raise NotSetError(message)


def _from_variables(host: Value[str], port: Value[int], env_url: str) -> Endpoint:
    query = env_url.removeprefix("env://")
    return Endpoint(
        host=host.get(),
        port=port.get(),
        url=f"tcp://{_join(host.get(), port.get())}{query}",
        origin=f"MASTER_ADDR from {_origin(host)}, MASTER_PORT from {_origin(port)}",
        port_variable="MASTER_PORT",
    )


def _origin(value: Value[str] | Value[int]) -> str:
    if value.derived_from:
        return value.derived_from
    return value.origin if value.variable == value.field.variable else value.source


def _ask_launcher(resolution: Resolution, values: Values, timeout: float) -> Values:
    """Return what an MPI launcher can tell, and its variables do not."""
    starter = resolution.starter()
    if starter is None or starter.protocol is None or resolution.is_alone():
        return Values()
    wanted = _worth_asking(resolution, values)
    if not wanted:
        return Values()

    launcher = starter.launcher
    protocol = starter.protocol
    rank = values[RANK].get()
    awaited = f"rank {rank} is waiting for {launcher.name} to name the master"
    if protocol == "pmi":
        awaited += ", which it does once every rank has called init()"
    debug("asking %s for the master, over %s", launcher.name, protocol)
    try:
        answers = wait_for(
            lambda: _ask_once(protocol, rank, launcher.name), Deadline(timeout), lambda: awaited
        )
    except Overdue:
        raise RendezvousError(
            f"Gave up after {timeout:g} s: {awaited}. To learn which ranks are absent, add "
            f"`{launcher.master_option}` to the launcher's arguments."
        ) from None
    except OSError as error:
        missing = sorted(field.variable for field in wanted if field not in values)
        if not missing:
            return Values()  # the guess has to do
        fix = f"Add `{launcher.master_option}` to its arguments"
        if WORLD_SIZE in wanted:
            fix = "Leave out -pmi-port"
        raise ConfigError(
            f"{launcher.name} sets no {' or '.join(missing)}, and asking it failed ({error}). "
            f"{fix}."
        ) from None
    return answers.only(wanted)


def _worth_asking(resolution: Resolution, values: Values) -> list[AnyField]:
    wanted: list[AnyField] = []
    if WORLD_SIZE not in values:
        wanted.append(WORLD_SIZE)
    if INIT_METHOD not in values or values[INIT_METHOD].get().startswith("env://"):
        # Slurm's first node is only a guess at where mpirun put rank 0.
        if resolution.supplier(MASTER_ADDR) is None and not resolution.on_one_node():
            wanted.append(MASTER_ADDR)
        if MASTER_PORT not in values:
            wanted.append(MASTER_PORT)
    return wanted


def _ask_once(protocol: str, rank: int, launcher: str) -> Values:
    if protocol not in _answers:
        texts = pmi.ask(rank) if protocol == "pmi" else pmix.ask()
        told = [Value(field, field.variable, text, f"asking {launcher}") for field, text in texts]
        _answers[protocol] = Values(*told)
    return _answers[protocol]
