"""Where the nodes meet: what the flags say, completed as `init()` would for ranks."""

from __future__ import annotations

import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

from mlenv.core.fields import (
    INIT_METHOD,
    LOCAL,
    MASTER_ADDR,
    MASTER_PORT,
    RANK,
    WORLD_SIZE,
    T,
    parse_host,
    parse_port,
)
from mlenv.core.values import Value, Values, known
from mlenv.detection.base import Source
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.launch.placement.numbering import Numbering
from mlenv.launch.placement.settings import RendezvousConf
from mlenv.registry.checks import checked_values
from mlenv.registry.current import current
from mlenv.registry.resolution import Resolution
from mlenv.rendezvous.endpoint import find_endpoint

# Torchrun's defaults.
_STATIC_PORT = 29500
_C10D_PORT = 29400
_FLAGS = "the flags of mlenv run"  # as a value's source
_DEFAULT = "torchrun's default"


class Address(NamedTuple):
    """What the flags say of where to meet."""

    host: str | None
    port: int | None
    file: str = ""


class StorePlace(NamedTuple):
    """Where the nodes' store is: at a port, or else in a file."""

    node_count: int  # some launchers tell it only along with the address
    host: str = ""
    port: int = 0
    file: str = ""


def read_address(
    flags: Flags, outer: Source | None, conf: RendezvousConf, numbering: Numbering | None
) -> Address:
    """Read `--master-addr` and `--master-port`, and `--rdzv-endpoint`, which overrides them."""
    host = _unless_launchers(flags.get("master-addr"), parse_host, outer)
    port = _unless_launchers(flags.get("master-port"), parse_port_or_zero, outer)
    is_file = conf.is_file_store()
    endpoint = flags.get("rdzv-endpoint")
    if endpoint is None:
        return Address(host, port)
    if is_file:
        return Address(host, port, file=endpoint.text)

    endpoints_host, endpoints_port = endpoint.parse(_parse_endpoint)
    if endpoints_host != host:
        _warn_if_typed(flags, "master-addr", endpoint)
    if endpoints_port is not None and endpoints_port != port:
        _warn_if_typed(flags, "master-port", endpoint)
        port = endpoints_port
    if port is None and numbering is not None:
        port = _C10D_PORT if numbering.is_c10d else _STATIC_PORT
    return Address(endpoints_host, port)


def parse_port_or_zero(text: str) -> int:
    return 0 if text == "0" else parse_port(text)


def _parse_endpoint(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return parse_host(text), None
    return parse_host(host), parse_port_or_zero(port)


def _unless_launchers(
    given: Given | None, parse: Callable[[str], T], outer: Source | None
) -> T | None:
    """Parse a flag, but not a variable of the launcher's, which has its own place in precedence."""
    if given is None:
        return None
    if outer and any(value.variable == given.name for value in outer.values):
        return None
    return given.parse(parse)


def _warn_if_typed(flags: Flags, name: str, endpoint: Given) -> None:
    if given := flags.without_variables().get(name):
        warn(f"{endpoint} overrides {given}. Remove one of them.")


def find_store(numbering: Numbering, address: Address, timeout: float) -> StorePlace:
    """Complete the address from the launcher, the environment and `.env`."""
    if address.file:
        node_count = numbering.nodes.max if numbering.nodes else 0
        return StorePlace(node_count, file=address.file)
    given = _nodes_as_ranks(numbering, address)
    defaults = _defaults(numbering, current().supposing(given))
    resolution = current().supposing(Values(*given, *defaults))
    values, endpoint = find_endpoint(resolution, checked_values(resolution), timeout)
    node_count = values[WORLD_SIZE].get()
    if endpoint:
        return StorePlace(node_count, endpoint.host, endpoint.port)
    method = values[INIT_METHOD]
    url = urllib.parse.urlparse(method.get())
    if url.scheme != "file":
        raise ConfigError(f"the nodes cannot meet at {method}. Pass --master-addr.")
    return StorePlace(node_count, file=url.path)


def _nodes_as_ranks(numbering: Numbering, address: Address) -> Values:
    """Return the fields of a world that has one rank for each node."""
    values: list[Value[int] | Value[str]] = []
    if numbering.starter and numbering.is_from_starter:
        # Only the launcher's own values count. A batch script's variables are meant for the ranks.
        values += numbering.starter.values.only(LOCAL)
    elif numbering.nodes:
        # As an assignment, a node's number is not held to the platform's promise of more ranks.
        size = numbering.nodes.max
        values.append(known(WORLD_SIZE, size, _FLAGS))
        values.append(known(RANK, min(numbering.number or 0, size - 1), _FLAGS))
    else:
        values.append(known(RANK, 0, _FLAGS))
    if address.host:
        values.append(known(MASTER_ADDR, address.host, _FLAGS))
        values.append(known(INIT_METHOD, "env://", _FLAGS))
    if address.port:
        values.append(known(MASTER_PORT, address.port, _FLAGS))
    return Values(*values)


def _defaults(numbering: Numbering, resolution: Resolution) -> Values:
    """Return torchrun's defaults for what nothing else has given."""
    starter = numbering.starter
    if starter and starter.protocol:
        return Values()  # it tells the endpoint when it is asked
    # A launcher that has not started these nodes would derive another endpoint on each.
    find = resolution.value if starter else resolution.supplier
    if find(MASTER_ADDR) or find(INIT_METHOD):
        return Values(None if find(MASTER_PORT) else known(MASTER_PORT, _STATIC_PORT, _DEFAULT))
    if numbering.is_c10d:
        port = None if find(MASTER_PORT) else known(MASTER_PORT, _C10D_PORT, _DEFAULT)
        return Values(known(MASTER_ADDR, "localhost", _DEFAULT), port)
    raise ConfigError(
        "the nodes cannot meet: MASTER_ADDR is not set. Pass --master-addr with the "
        "address of node 0."
    )
