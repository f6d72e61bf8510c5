"""Which node of how many this is: from the flags, the outer launcher, or NNODES and NODE_RANK."""

from __future__ import annotations

from collections.abc import Callable

from mlenv.core.fields import LAUNCHER, RANK, WORLD, WORLD_SIZE, T
from mlenv.core.parsers import (
    LOOPBACK,
    parse_count,
    parse_host,
    parse_index,
    parse_port,
    parse_seconds,
)
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.launch.nodes import Meeting, Place
from mlenv.launchers.base import Launcher, Source
from mlenv.launchers.torchrun import NODE_COUNT
from mlenv.registry.checks import check_launcher
from mlenv.registry.current import current

_PORTS = {"static": 29500, "c10d": 29400}  # torchrun's
_OF_SEVERAL_NODES = ("master-addr", "rdzv-endpoint", "rdzv-backend", "rdzv-id", "rdzv-conf")


def outer_launcher() -> Source | None:
    """Return the launcher that started this process; `.env` cannot stand in for one."""
    now = current()
    now.warn(*WORLD)
    return next((source for source in now.resolution.launchers if source.defines_world), None)


def settle(flags: Flags, outer: Source | None) -> Meeting:
    nodes = _node_count(flags)
    if standalone := flags.get("standalone"):
        return _alone(flags, standalone, nodes)
    place = _place(flags, outer, nodes)
    is_c10d = flags.parse("rdzv-backend", str) == "c10d"
    host = _unless_launchers(flags.get("master-addr"), outer, parse_host)
    port = _unless_launchers(flags.get("master-port"), outer, _parse_port)
    if endpoint := flags.get("rdzv-endpoint"):
        new_host, new_port = endpoint.parse(_parse_endpoint)
        for name, old, new in (("master-addr", host, new_host), ("master-port", port, new_port)):
            given = flags.get(name)
            if given and not given.is_variable and new not in (None, old):
                warn(f"{endpoint} overrides {given}. Remove one of them.")
        host, port = new_host, port if new_port is None else new_port
        if port is None and place:
            port = _PORTS["c10d" if is_c10d else "static"]
    run_id, timeout = flags.parse("rdzv-id", str), _timeout(flags)
    if place is None:
        given = flags.get("master-addr")
        is_named = given and not given.is_variable and not endpoint
        return Meeting(None, host if is_named else LOOPBACK, port, run_id)
    if port == 0:
        raise ConfigError(
            f"{endpoint or flags.get('master-port')}: other nodes cannot know which port that is. "
            "Give every node the same port above 0."
        )
    return Meeting(place, host, port, run_id, timeout)


def _unless_launchers(
    given: Given | None, outer: Source | None, parse: Callable[[str], T]
) -> T | None:
    """A variable that the launcher has set keeps its place in the order of precedence."""
    is_launchers = given and outer and any(value.variable == given.name for value in outer.values)
    return given.parse(parse) if given and not is_launchers else None


def _alone(flags: Flags, standalone: Given, nodes: Given | None) -> Meeting:
    if nodes and not nodes.is_variable and nodes.parse(_parse_nodes) > 1:
        raise ConfigError(f"{standalone} means one node, against {nodes}. Remove one of them.")
    for given in filter(None, map(flags.get, _OF_SEVERAL_NODES)):
        if not given.is_variable:
            warn(f"{given} has no effect beside {standalone}. Remove one of them.")
    return Meeting(None, LOOPBACK, flags.parse("master-port", _parse_port))


def _node_count(flags: Flags) -> Given | None:
    given = flags.get("nnodes")
    if given and len(set(given.text.split(":"))) > 1:
        if not given.is_variable:  # Kubeflow's launcher has advice for that
            given.refuse("mlenv run starts jobs of a fixed size, not elastic ones")
        return None
    return given


def _stated(flags: Flags, starter: Source | None, nodes: Given | None) -> tuple[Given | None, ...]:
    """Return the node's number and the count, as far as they outrank the launcher's."""
    node = flags.get("node-rank")
    if starter is None or starter.launcher.is_plain:
        node = node or Given.of_variable("NODE_RANK")
        nodes = nodes or (Given.of_variable(NODE_COUNT) if node else None)
    if (
        nodes
        and nodes.is_variable
        and starter
        and not (starter.launcher.is_plain and nodes.text != "1")
    ):
        nodes = None  # left over from elsewhere, or the launcher's own
    if node and node.is_variable and (nodes is None or nodes.text == "1"):
        node = None
    launched = starter.values.get(RANK) if starter else None
    is_numbered = starter is not None and not starter.launcher.is_plain
    if node and launched and is_numbered and flags.parse("rdzv-backend", str) == "c10d":
        # Torchrun ignores it there, so lines work in which it is the same on every node.
        if node.parse(parse_index) != launched.get():
            warn(f"ignoring {node} for {launched}, as the backend is c10d. Remove the flag.")
        node = None
    return node, nodes


def _place(flags: Flags, outer: Source | None, nodes: Given | None) -> Place | None:
    """Return None for a job of one node."""
    forced = current().inputs.inherited.read(LAUNCHER)
    if forced and forced.get() == Launcher.name and (nodes is None or nodes.is_variable):
        return None
    size = outer.values.get(WORLD_SIZE) if outer else None
    starter = None if size and size.get() == 1 else outer  # one that has started several
    node, nodes = _stated(flags, starter, nodes)
    count = nodes.parse(_parse_nodes) if nodes else None
    if count is None and starter is None:
        _check_alone(node, outer)
        return None
    if count == 1 and node is None:
        return None

    if starter and node is None:
        if count and size and count != size.get() and not starter.launcher.is_plain:
            raise ConfigError(
                f"{nodes} is at odds with {size}. Start mlenv run once on each node, as with "
                "srun --ntasks-per-node=1, or give each its --node-rank."
            )
    elif node is None and flags.parse("rdzv-backend", str) == "c10d":
        raise ConfigError(
            f"{nodes}: nothing gives this node's number. Add --node-rank, or use torchrun, whose "
            "c10d rendezvous numbers the nodes as they come."
        )
    launched = starter.values.get(RANK) if starter else None
    rank = node.parse(parse_index) if node else launched.get() if launched else 0
    count = count or (size.get() if size else None)
    said_rank, said_count = node or launched or "no --node-rank, so 0,", nodes or size
    if count and rank >= count:
        raise ConfigError(
            f"{said_rank} must be below {said_count}, since counting starts at 0. "
            "Correct one of them."
        )
    reading = (
        f"mlenv run is started once on each node, so each rank named here is a node. It read "
        f"{said_rank} as this node's number, and {said_count} as the number of nodes. If that is "
        "wrong, as where WORLD_SIZE counts all processes, pass --nnodes and --node-rank."
    )
    is_launchers = starter is not None and not (node or nodes or starter.per_node)
    if count == 1:
        return None
    return Place(None if is_launchers else rank, None if is_launchers else count, starter, reading)


def _check_alone(node: Given | None, outer: Source | None) -> None:
    """Nothing gives a number of nodes. Say so where there are signs of several."""
    if node and node.parse(parse_index):
        raise ConfigError(f"{node} is one of several nodes, but of how many? Add --nnodes.")
    if outer:
        return
    resolution = current().resolution
    check_launcher(resolution)
    size, nodes = Given.of_variable("WORLD_SIZE"), Given.of_variable(NODE_COUNT)
    if (stated := Given.of_variable("NODE_RANK")) and size and size.text != "1":
        raise ConfigError(
            f"{stated} does not tell mlenv run how many nodes there are, since {size} may count "
            "nodes or processes. Pass --nnodes."
        )
    if nodes and nodes.text != "1":
        warn(f"{nodes} is set, but no NODE_RANK, so this node runs alone. Pass --node-rank.")
    for source in resolution.launchers:
        if source.has_idle_nodes and source.advice:
            warn(source.advice)


def _timeout(flags: Flags) -> float | None:
    given, seconds = flags.get("rdzv-conf"), None
    for pair in given.text.split(",") if given else ():
        key, _, text = pair.partition("=")
        assert given
        if key.strip() in ("timeout", "join_timeout"):
            seconds = given._replace(text=text).parse(parse_seconds)
        else:
            given.refuse(f"mlenv run takes only timeout and join_timeout, not {key}")
    return seconds


def _parse_nodes(text: str) -> int:
    return parse_count(text.partition(":")[0])  # 2:2 is of a fixed size too


def _parse_port(text: str) -> int:
    return 0 if text == "0" else parse_port(text)


def _parse_endpoint(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return parse_host(text), None
    return parse_host(host), _parse_port(port)
