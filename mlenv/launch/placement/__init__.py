"""Which node of how many this is, and where they meet: from flags, the launcher or variables."""

from __future__ import annotations

import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

from mlenv.core import fields
from mlenv.core.fields import MASTER_PORT, RANK, WORLD_SIZE, T, parse_host, parse_index
from mlenv.core.values import Value, Values
from mlenv.detection.base import Launcher, Source
from mlenv.detection.torchrun import NODE_COUNT, Plain
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.registry.current import current
from mlenv.registry.resolution import check_launcher
from mlenv.registry.setters import scoped
from mlenv.registry.topology import current_values
from mlenv.rendezvous.endpoint import find_endpoint
from mlenv.runtime.options import rendezvous_seconds

_STATIC_PORT, _C10D_PORT = 29500, 29400  # torchrun's
_OF_SEVERAL_NODES = ("master-addr", "rdzv-endpoint", "rdzv-backend", "rdzv-id", "rdzv-conf")
# Of --rdzv-conf.
_TORCHS_SETTINGS = (
    *("last_call_timeout", "close_timeout", "heartbeat_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)
_OUR_SETTINGS = ("timeout", "join_timeout", "read_timeout", "is_host", "store_type", "use_libuv")


class Alone(NamedTuple):
    host: str
    port: int  # 0 for any
    run_id: str | None = None


class Several(NamedTuple):
    min_nodes: int
    max_nodes: int
    number: int | None  # this node's, unless c10d is to choose
    is_c10d: bool
    can_replace_a_node: bool  # srun and mpirun do not start a task again
    # The nodes' store is at that port, or else in that file.
    host: str
    port: int
    file: str
    serves: bool | None  # None: if the host is this machine
    use_libuv: bool | None
    local_addr: str | None
    run_id: str | None
    timeout: float
    read_timeout: float
    torch_settings: dict[str, float]
    reading: str  # tells the user where the numbers came from

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def where(self) -> str:
        return self.file or f"{self.host}:{self.port}"

    @property
    def keep_alive(self) -> float:
        """As in torch's rendezvous."""
        settings = self.torch_settings
        return settings.get("keep_alive_interval", 5) * settings.get("keep_alive_max_attempt", 3)


class _Numbers(NamedTuple):
    number: int | None
    span: tuple[int, int] | None  # the fewest and the most nodes; None until the launcher is asked
    is_c10d: bool
    starter: Source | None
    is_starters: bool  # its ranks are the nodes
    reading: str


class _Address(NamedTuple):
    """What the flags say of where to meet."""

    host: str | None
    port: int | None
    file: str = ""


def outer_launcher() -> Source | None:
    """Return the launcher that started this process as a node; `.env` cannot stand in for one."""
    if _is_inside_a_rank():
        return None
    launchers = current().resolution.launchers
    starter = next((source for source in launchers if source.defines_world), None)
    return starter or _described_node()


def _is_inside_a_rank() -> bool:
    """Tell whether a rank of another job has started this process, and not a launcher of nodes."""
    resolution = current().resolution
    starter = next((source for source in resolution.launchers if source.defines_world), None)
    if starter is None:
        return False
    has_called_init = starter.launcher.is_plain and resolution.inheritance.launcher is not None
    return has_called_init or starter.launcher.starts_workers


def _described_node() -> Source | None:
    """Read the variables with which a platform such as MosaicML describes a node and its job."""
    environ = current().inputs.inherited
    node, size = environ.read(fields.NODE_RANK), environ.read(WORLD_SIZE)
    local_size = environ.read(fields.LOCAL_WORLD_SIZE)
    if not (node and size and local_size):
        return None
    try:
        count, rest = divmod(size.get(), local_size.get())
        if rest or node.get() >= count:
            return None  # WORLD_SIZE counts something else
    except ConfigError:
        return None  # flags may make them needless
    values = Values(
        node.as_field(RANK),
        Value(WORLD_SIZE, "WORLD_SIZE/LOCAL_WORLD_SIZE", str(count), "the environment"),
    )
    return Source(values, Plain(), defines_world=True, per_node=True, promised_ranks=local_size)


def settle(flags: Flags, outer: Source | None) -> Alone | Several:
    if standalone := flags.get("standalone"):
        return _standalone(flags, standalone)
    if _is_inside_a_rank() and not any(_typed(flags, name) for name in ("nnodes", "node-rank")):
        return _job_of_its_own(flags)
    settings, numbers = _settings(flags), _numbers(flags, outer)
    address, endpoint = _address(flags, outer, settings), flags.get("rdzv-endpoint")
    if numbers and endpoint and address.port is None and not address.file:
        address = address._replace(port=_C10D_PORT if numbers.is_c10d else _STATIC_PORT)
    if numbers and address.port != 0:
        return _several(flags, settings, numbers, address)
    if numbers and not (numbers.span and numbers.span[0] == 1):
        raise ConfigError(
            f"{endpoint or flags.get('master-port')}: other nodes cannot know which port that is. "
            "Give every node the same port above 0."
        )
    given = flags.get("master-addr")
    named = address.host if given and not given.is_variable and not endpoint else None
    host = flags.parse("local-addr", parse_host) or named or fields.LOOPBACK
    return Alone(host, _preferred_port(address.port), flags.parse("rdzv-id", str))


def _typed(flags: Flags, name: str) -> Given | None:
    """Return a flag only if it is on the command line."""
    given = flags.get(name)
    return given if given and not given.is_variable else None


def _job_of_its_own(flags: Flags) -> Alone:
    """Place a job that a rank starts. The inherited variables are about that rank's job."""

    def read(name: str, parse: Callable[[str], T]) -> T | None:
        given = _typed(flags, name)
        return given.parse(parse) if given else None

    host = read("local-addr", parse_host) or read("master-addr", parse_host) or fields.LOOPBACK
    return Alone(host, read("master-port", _parse_port) or 0, read("rdzv-id", str))


def _standalone(flags: Flags, standalone: Given) -> Alone:
    nodes = flags.get("nnodes")
    if nodes and not nodes.is_variable and nodes.parse(_parse_nodes)[0] > 1:
        raise ConfigError(f"{standalone} means one node, against {nodes}. Remove one of them.")
    for given in filter(None, map(flags.get, _OF_SEVERAL_NODES)):
        if not given.is_variable:
            warn(f"{given} has no effect beside {standalone}. Remove one of them.")
    host = flags.parse("local-addr", parse_host) or fields.LOOPBACK
    return Alone(host, _preferred_port(flags.parse("master-port", _parse_port)))


def _address(flags: Flags, outer: Source | None, settings: dict[str, Given]) -> _Address:
    def read(flag: str, parse: Callable[[str], T]) -> T | None:
        """A variable that the launcher has set keeps its place in the order of precedence."""
        given = flags.get(flag)
        is_launchers = given and outer and any(each.variable == given.name for each in outer.values)
        return given.parse(parse) if given and not is_launchers else None

    host, port = read("master-addr", parse_host), read("master-port", _parse_port)
    endpoint = flags.get("rdzv-endpoint")
    is_file = "store_type" in settings and settings["store_type"].parse(_parse_store_type) == "file"
    if is_file or not endpoint:
        return _Address(host, port, endpoint.text if endpoint else "")
    new_host, new_port = endpoint.parse(_parse_endpoint)
    for name, old, new in (("master-addr", host, new_host), ("master-port", port, new_port)):
        given = flags.get(name)
        if given and not given.is_variable and new not in (None, old):
            warn(f"{endpoint} overrides {given}. Remove one of them.")
    return _Address(new_host, port if new_port is None else new_port)


def _preferred_port(given: int | None) -> int:
    if given is not None:
        return given
    resolution = current().resolution
    return (resolution.supplier(MASTER_PORT) and resolution.get(MASTER_PORT)) or 0


def _several(
    flags: Flags, settings: dict[str, Given], numbers: _Numbers, address: _Address
) -> Several:
    def setting(name: str, parse: Callable[[str], T]) -> T | None:
        return settings[name].parse(parse) if name in settings else None

    seconds, starter = fields.parse_seconds, numbers.starter
    timeout = setting("join_timeout", seconds) or setting("timeout", seconds)
    timeout = timeout or rendezvous_seconds()
    size, host, port, file = _find_store(numbers, address, timeout)
    fewest, most = numbers.span or (size, size)
    serves = setting("is_host", _parse_truth)
    if serves is None and not numbers.is_c10d:
        if starter and numbers.is_starters:
            serves = starter.launcher.serves_store(current().inputs.inherited, host)
        serves = numbers.number == 0 if serves is None else serves
    torchs = {name: settings[name].parse(seconds) for name in _TORCHS_SETTINGS if name in settings}
    is_started_once = starter is not None and not (starter.per_node or starter.launcher.is_plain)
    return Several(
        min_nodes=fewest,
        max_nodes=most,
        number=numbers.number,
        is_c10d=numbers.is_c10d,
        can_replace_a_node=fewest < most or not is_started_once,
        host=host,
        port=port,
        file=file,
        serves=serves,
        use_libuv=setting("use_libuv", _parse_truth),
        local_addr=flags.parse("local-addr", parse_host),
        run_id=flags.parse("rdzv-id", str),
        timeout=timeout,
        read_timeout=setting("read_timeout", seconds) or 60,
        torch_settings=torchs,
        reading=numbers.reading,
    )


def _find_store(numbers: _Numbers, address: _Address, timeout: float) -> tuple[int, str, int, str]:
    """Return the number of nodes and their host, port and file, as `init()` would for ranks."""
    (host, port, file), starter = address, numbers.starter
    most = numbers.span[1] if numbers.span else None
    if file:
        return most or 0, "", 0, file
    # A batch script's local variables are meant for the ranks.
    own = starter.values if starter and numbers.is_starters else Values()
    local_rank, local_size = (own.get(field) for field in fields.LOCAL)
    # As an assignment, a node's number is not held to the platform's promise of more ranks.
    with scoped(
        rank=None if numbers.is_starters else min(numbers.number or 0, (most or 1) - 1),
        world_size=None if numbers.is_starters else most,
        local_rank=local_rank.get() if local_rank else None,
        local_world_size=local_size.get() if local_size else None,
        master_addr=host,
        master_port=port,
        init_method="env://" if host else None,
    ):
        resolution = current().resolution
        can_ask = starter and starter.protocol
        # A launcher that has not started these nodes would derive another endpoint on each.
        find = resolution.value if starter else resolution.supplier
        has_host = can_ask or find(fields.MASTER_ADDR) or find(fields.INIT_METHOD)
        if not (has_host or numbers.is_c10d):
            raise ConfigError(
                "the nodes cannot meet: MASTER_ADDR is not set. Pass --master-addr with the "
                "address of node 0."
            )
        usual = _STATIC_PORT if has_host else _C10D_PORT
        with scoped(
            master_addr=None if has_host else "localhost",
            master_port=None if can_ask or find(MASTER_PORT) else usual,
        ):
            values, endpoint = find_endpoint(*current_values(), timeout)
    size = values[WORLD_SIZE].get()
    if endpoint:
        return size, endpoint.host, endpoint.port, ""
    method = values[fields.INIT_METHOD]
    if (url := urllib.parse.urlparse(method.get())).scheme != "file":
        raise ConfigError(f"the nodes cannot meet at {method}. Pass --master-addr.")
    return size, "", 0, url.path


def _stated(
    flags: Flags, starter: Source | None, nodes: Given | None, *, is_c10d: bool
) -> tuple[Given | None, Given | None]:
    """Return the node's number and the count, as far as they outrank the launcher's."""
    node = flags.get("node-rank")
    is_plain = starter is None or starter.launcher.is_plain
    if is_plain:
        node = node or Given.of_variable("NODE_RANK")
        nodes = nodes or (Given.of_variable(NODE_COUNT) if node else None)
    if nodes and nodes.is_variable and starter and (nodes.text == "1" or not is_plain):
        nodes = None  # left over from elsewhere, or the launcher's own
    if node and node.is_variable and (nodes is None or nodes.text == "1"):
        node = None
    launched = starter.values.get(RANK) if starter else None
    if node and launched and is_c10d and not is_plain:
        # Torchrun ignores it there, so lines work in which it is the same on every node.
        if node.parse(parse_index) != launched.get():
            warn(f"ignoring {node} for {launched}, as the backend is c10d. Remove the flag.")
        node = None
    return node, nodes


def _numbers(flags: Flags, outer: Source | None) -> _Numbers | None:
    """Return None for a job of one node."""
    nodes = flags.get("nnodes")
    is_range = nodes is not None and len(set(nodes.text.split(":"))) > 1
    is_c10d = is_range or flags.parse("rdzv-backend", str) == "c10d"
    forced = current().inputs.inherited.read(fields.LAUNCHER)
    if forced and forced.get() == Launcher.name and (nodes is None or nodes.is_variable):
        return None
    size = outer.values.get(WORLD_SIZE) if outer else None
    starter = None if size and size.get() == 1 else outer  # one that has started several
    node, nodes = _stated(flags, starter, nodes, is_c10d=is_c10d)
    span = nodes.parse(_parse_nodes) if nodes else None
    if span == (1, 1) and node is None:
        return None
    if not (span and (node or is_c10d)):
        _refuse_conflict(outer)
    if span is None and starter is None:
        _check_alone(node, outer)
        return None

    is_counted = starter is not None and node is None and not starter.launcher.is_plain
    if is_counted and size and span and span[0] == span[1] != size.get():
        raise ConfigError(
            f"{nodes} is at odds with {size}. Start mlenv run once on each node, as with "
            "srun --ntasks-per-node=1, or give each its --node-rank."
        )
    launched = starter.values.get(RANK) if starter else None
    if is_c10d and not (node or launched):
        reading = f"If more nodes have come than {nodes} allows, this one may have no place."
        return _Numbers(None, span, is_c10d, starter, False, reading if nodes else "")
    number = node.parse(parse_index) if node else launched.get() if launched else 0
    span = span or ((size.get(), size.get()) if size else None)
    said_number, said_count = node or launched or "no --node-rank, so 0,", nodes or size
    if span and span[0] == span[1] <= number:
        raise ConfigError(
            f"{said_number} must be below {said_count}, since counting starts at 0. "
            "Correct one of them."
        )
    if span == (1, 1):
        return None
    is_starters = starter is not None and not (node or nodes or starter.per_node)
    sharing = starter.values.get(fields.LOCAL_WORLD_SIZE) if starter and is_starters else None
    if sharing and sharing.get() > 1:
        raise ConfigError(
            f"{sharing} says that this node runs mlenv run {sharing.get()} times. For one job, "
            "start it once on each node, as with srun --ntasks-per-node=1, or pass --nnodes to "
            "count each as a node. For independent jobs, pass --standalone."
        )
    reading = (
        f"mlenv run is started once on each node. It read {said_number} as this node's number, and "
        f"{said_count} as the number of nodes. If that is wrong, as where WORLD_SIZE counts all "
        "processes, pass --nnodes and --node-rank."
    )
    return _Numbers(number, span, is_c10d, starter, is_starters, reading)


def _refuse_conflict(outer: Source | None) -> None:
    """Refuse to take the nodes from variables that an image or `.env` may have left over."""
    resolution = current().resolution
    is_in_doubt = resolution.forced if outer is None else outer.launcher.is_plain
    if resolution.conflict and is_in_doubt:
        raise ConfigError(resolution.conflict)


def _check_alone(node: Given | None, outer: Source | None) -> None:
    """Nothing gives a number of nodes. Refuse to train alone where there are signs of several."""
    if node and node.parse(parse_index):
        raise ConfigError(f"{node} is one of several nodes, but of how many? Add --nnodes.")
    to_run_alone = "or --standalone to run alone"
    nodes = Given.of_variable(NODE_COUNT)
    if nodes and nodes.text != "1":
        raise ConfigError(
            f"{nodes} is set, but nothing gives this node's number. Pass --nnodes and --node-rank, "
            f"{to_run_alone}."
        )
    if in_file := _nodes_in_dotenv():
        raise ConfigError(
            f"{' and '.join(in_file)}: mlenv run takes no nodes from .env, which they may share. "
            f"Export the variables, or pass --nnodes and --node-rank, {to_run_alone}."
        )
    if outer:
        return
    resolution = current().resolution
    check_launcher(resolution)
    size = Given.of_variable("WORLD_SIZE")
    if (stated := Given.of_variable("NODE_RANK")) and size and size.text != "1":
        raise ConfigError(
            f"{stated} does not tell mlenv run how many nodes there are, since {size} may count "
            "nodes or processes. Pass --nnodes."
        )
    if stated and stated.parse(parse_index) and nodes is None:
        raise ConfigError(
            f"{stated} is one of several nodes, but of how many? Add --nnodes, {to_run_alone}."
        )
    for source in resolution.launchers:
        if source.has_idle_nodes and source.advice:
            warn(source.advice)


def _nodes_in_dotenv() -> list[str]:
    """Return the keys of `.env` that speak of several nodes, and that no variable overrules."""
    alone = {NODE_COUNT: "1", "NODE_RANK": "0", "PET_NNODES": "1", "PET_NODE_RANK": "0"}
    if Given.of_variable(NODE_COUNT):
        return []
    found = []
    for key, text_if_alone in alone.items():
        entry = current().inputs.dotenv.entry(key)
        if entry and entry.text.strip() not in ("", text_if_alone) and not Given.of_variable(key):
            # Only a number is shown, since a broken line may hold another key's value.
            shown = f"{key}={entry.text}" if entry.text.isdigit() else key
            found.append(f"{shown} (from {entry.source})")
    return found


def _settings(flags: Flags) -> dict[str, Given]:
    """Return the values of --rdzv-conf by key."""
    given, settings = flags.get("rdzv-conf"), {}
    for pair in given.text.split(",") if given else ():
        key, _, text = map(str.strip, pair.partition("="))
        assert given
        if key in (known := (*_OUR_SETTINGS, *_TORCHS_SETTINGS)):
            settings[key] = given._replace(text=text)
        else:
            warn(f"ignoring {key!r} in {given}, as torchrun does. Use {', '.join(known)}.")
    return settings


def _parse_nodes(text: str) -> tuple[int, int]:
    fewest, colon, most = text.partition(":")
    span = fields.parse_count(fewest), fields.parse_count(most if colon else fewest)
    if span[0] > span[1]:
        raise ValueError("is no range. Write it as MIN:MAX")
    return span


def _parse_truth(text: str) -> bool:
    short = {"t": "1", "y": "1", "f": "0", "n": "0"}  # torch takes these too
    return fields.parse_switch(short.get(text.lower(), text))


def _parse_store_type(text: str) -> str:
    if text.lower() not in ("tcp", "file"):
        raise ValueError("is no store_type. Use tcp or file")
    return text.lower()


def _parse_port(text: str) -> int:
    return 0 if text == "0" else fields.parse_port(text)


def _parse_endpoint(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return parse_host(text), None
    return parse_host(host), _parse_port(port)
