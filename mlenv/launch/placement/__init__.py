"""Which node of how many this is, and where the nodes meet.

Flags, variables and the launcher that started `mlenv run` all have a say. `find_placement()` asks
who that launcher is (`outer.py`), then for the node's number and the count (`numbering.py`), and
then for the address (`address.py`). `--rdzv-conf` is read in `settings.py`.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlenv.core.fields import LOOPBACK, MASTER_PORT, parse_host
from mlenv.detection.base import Source
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.launch.placement.address import Address, find_store, parse_port_or_zero, read_address
from mlenv.launch.placement.numbering import NodeRange, Numbering, find_numbering, parse_range
from mlenv.launch.placement.outer import is_inside_a_rank
from mlenv.launch.placement.settings import RendezvousConf
from mlenv.registry.current import current

_FLAGS_OF_SEVERAL_NODES = ("master-addr", "rdzv-endpoint", "rdzv-backend", "rdzv-id", "rdzv-conf")


@dataclass(frozen=True)
class Alone:
    """A job of this node alone, and where its ranks meet."""

    host: str
    port: int  # 0 for any
    run_id: str | None = None


@dataclass(frozen=True)
class Several:
    """This node's place in a job of several, and how it meets the others."""

    min_nodes: int
    max_nodes: int
    number: int | None  # this node's, unless c10d is to choose
    is_c10d: bool
    # One command, such as srun or mpirun, has started all nodes. It starts none of them again.
    is_started_together: bool
    explanation: str  # tells the user where the numbers came from

    # The nodes' store is at that port, or else in that file.
    host: str
    port: int
    file: str
    serves: bool | None  # None: if the host is this machine
    use_libuv: bool | None
    local_addr: str | None
    run_id: str | None

    # In seconds. `RendezvousConf` describes them.
    join_timeout: float
    read_timeout: float
    last_call: float
    keep_alive: float

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def can_replace_a_node(self) -> bool:
        return self.is_elastic or not self.is_started_together

    @property
    def where(self) -> str:
        return self.file or f"{self.host}:{self.port}"


def find_placement(flags: Flags, outer: Source | None) -> Alone | Several:
    """Decide whether this node is a job of its own. `outer` is the launcher that started it."""
    if standalone := flags.get("standalone"):
        return _standalone(flags, standalone)
    typed = flags.without_variables()
    if is_inside_a_rank() and not (typed.get("nnodes") or typed.get("node-rank")):
        return _job_of_a_rank(typed)

    conf = RendezvousConf(flags.get("rdzv-conf"))
    numbering = find_numbering(flags, outer)
    address = read_address(flags, outer, conf, numbering)
    if numbering is None:
        return _alone(flags, address)
    if address.port != 0:
        return _several(flags, conf, numbering, address)
    if numbering.nodes is not None and numbering.nodes.min == 1:
        return _alone(flags, address)  # no other node could find it, and it needs none
    raise ConfigError(
        f"{flags.get('rdzv-endpoint') or flags.get('master-port')}: other nodes cannot know which "
        "port that is. Give every node the same port above 0."
    )


def _standalone(flags: Flags, standalone: Given) -> Alone:
    typed = flags.without_variables()
    nodes = typed.get("nnodes")
    if nodes and nodes.parse(parse_range).min > 1:
        raise ConfigError(f"{standalone} means one node, against {nodes}. Remove one of them.")
    for name in _FLAGS_OF_SEVERAL_NODES:
        if given := typed.get(name):
            warn(f"{given} has no effect beside {standalone}. Remove one of them.")
    host = flags.parse("local-addr", parse_host) or LOOPBACK
    return Alone(host, _preferred_port(flags.parse("master-port", parse_port_or_zero)))


def _job_of_a_rank(typed: Flags) -> Alone:
    """Place a job that a rank starts. The inherited variables are about that rank's own job."""
    host = typed.parse("local-addr", parse_host) or typed.parse("master-addr", parse_host)
    port = typed.parse("master-port", parse_port_or_zero)
    return Alone(host or LOOPBACK, port or 0, typed.parse("rdzv-id", str))


def _alone(flags: Flags, address: Address) -> Alone:
    """Place a job of one node. It stays on loopback unless the user has named an address."""
    host = flags.parse("local-addr", parse_host)
    is_master_named = flags.without_variables().get("master-addr") is not None
    if host is None and is_master_named and not flags.get("rdzv-endpoint"):
        host = address.host
    return Alone(host or LOOPBACK, _preferred_port(address.port), flags.parse("rdzv-id", str))


def _preferred_port(given: int | None) -> int:
    if given is not None:
        return given
    supplier = current().resolution.supplier(MASTER_PORT)
    if supplier is None or supplier.values[MASTER_PORT].text == "0":  # many tools' word for any
        return 0
    return supplier.values[MASTER_PORT].get()


def _several(flags: Flags, conf: RendezvousConf, numbering: Numbering, address: Address) -> Several:
    join_timeout = conf.join_timeout()
    store = find_store(numbering, address, join_timeout)
    nodes = numbering.nodes or NodeRange(store.node_count, store.node_count)
    conf.check_unused()
    return Several(
        min_nodes=nodes.min,
        max_nodes=nodes.max,
        number=numbering.number,
        is_c10d=numbering.is_c10d,
        is_started_together=_starts_all_nodes(numbering.starter),
        explanation=numbering.explanation,
        host=store.host,
        port=store.port,
        file=store.file,
        serves=_serves_store(conf, numbering, store.host),
        use_libuv=conf.use_libuv(),
        local_addr=flags.parse("local-addr", parse_host),
        run_id=flags.parse("rdzv-id", str),
        join_timeout=join_timeout,
        read_timeout=conf.read_timeout(),
        last_call=conf.last_call(),
        keep_alive=conf.keep_alive(),
    )


def _starts_all_nodes(starter: Source | None) -> bool:
    return starter is not None and not (starter.per_node or starter.launcher.is_plain)


def _serves_store(conf: RendezvousConf, numbering: Numbering, host: str) -> bool | None:
    """Tell whether this node listens at the endpoint; None if that depends on the address."""
    serves = conf.is_host()
    if serves is not None or numbering.is_c10d:
        return serves
    if numbering.starter and numbering.is_from_starter:
        serves = numbering.starter.launcher.serves_store(current().environ, host)
    if serves is None:
        return numbering.number == 0
    return serves
