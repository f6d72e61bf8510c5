"""This node's number, and the number of nodes.

Each comes from the first of: its flag; the outer launcher; `NODE_RANK` and `NNODES`; `RANK` and
`WORLD_SIZE`. Images and launch scripts leave such variables behind, so most of this file is about
which of them to believe.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mlenv.core.fields import LAUNCHER, LOCAL_WORLD_SIZE, RANK, WORLD_SIZE, parse_count, parse_index
from mlenv.core.values import Value
from mlenv.detection.base import Launcher, Source
from mlenv.detection.torchrun import NODE_COUNT
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.launch.placement.alone import refuse_signs_of_other_nodes
from mlenv.registry.current import current


class NodeRange(NamedTuple):
    """What `--nnodes` allows."""

    min: int
    max: int

    @property
    def is_fixed(self) -> bool:
        return self.min == self.max


_ONE_NODE = NodeRange(1, 1)


@dataclass(frozen=True)
class Numbering:
    """The numbers of a job of several nodes."""

    number: int | None  # None if c10d is to choose
    nodes: NodeRange | None  # None until the launcher has been asked, by PMI for one
    is_c10d: bool
    starter: Source | None  # the outer launcher, if it has started several processes
    is_from_starter: bool  # both numbers are that launcher's: what it calls ranks are the nodes
    explanation: str  # for the user, should the nodes fail to meet


@dataclass(frozen=True)
class _Claims:
    """What is said about the numbers, less the leftovers. The user outranks the starter."""

    number: Given | None
    count: Given | None
    starter: Source | None
    is_c10d: bool

    @property
    def nodes(self) -> NodeRange | None:
        return self.count.parse(parse_range) if self.count else None

    @property
    def is_complete(self) -> bool:
        """Tell whether the user has left nothing to the starter."""
        return self.count is not None and (self.number is not None or self.is_c10d)

    @property
    def starters_rank(self) -> Value[int] | None:
        return self.starter.values.get(RANK) if self.starter else None

    @property
    def starters_size(self) -> Value[int] | None:
        return self.starter.values.get(WORLD_SIZE) if self.starter else None


def find_numbering(flags: Flags, outer: Source | None) -> Numbering | None:
    """Return the numbers, or None for a job of one node."""
    if _is_launcher_turned_off() and not flags.without_variables().get("nnodes"):
        return None
    claims = _read_claims(flags, outer)
    if claims.nodes == _ONE_NODE and claims.number is None:
        return None
    if not claims.is_complete:
        _refuse_conflict(outer)
    if claims.count is None and claims.starter is None:
        refuse_signs_of_other_nodes(claims.number, outer)
        return None

    _check_count_against_starter(claims)
    if claims.is_c10d and not (claims.number or claims.starters_rank):
        return Numbering(
            number=None,
            nodes=claims.nodes,
            is_c10d=True,
            starter=claims.starter,
            is_from_starter=False,
            explanation="",
        )
    return _numbered(claims)


def parse_range(text: str) -> NodeRange:
    lowest, colon, highest = text.partition(":")
    nodes = NodeRange(parse_count(lowest), parse_count(highest if colon else lowest))
    if nodes.min > nodes.max:
        raise ValueError("is no range. Write it as MIN:MAX")
    return nodes


def _is_launcher_turned_off() -> bool:
    """Tell whether the environment has `MLENV_LAUNCHER=none`."""
    forced = current().environ.read(LAUNCHER)
    return forced is not None and forced.get() == Launcher.name


def _read_claims(flags: Flags, outer: Source | None) -> _Claims:
    number = flags.get("node-rank")
    count = flags.get("nnodes")
    is_range = count is not None and len(set(count.text.split(":"))) > 1
    is_c10d = is_range or flags.parse("rdzv-backend", str) == "c10d"
    starter = outer if _has_started_several(outer) else None

    has_own_variables = starter is not None and not starter.launcher.is_plain
    if not has_own_variables:
        number = number or Given.of_variable("NODE_RANK")
        if number and not count:
            count = Given.of_variable(NODE_COUNT)

    # Beside a starter, a variable's count is that launcher's own, or a 1 left over from elsewhere.
    if starter and count and count.is_variable and (has_own_variables or count.text == "1"):
        count = None
    # A variable's number means nothing without a count of several.
    if number and number.is_variable and (count is None or count.text == "1"):
        number = None
    # Torchrun ignores the number under c10d, so lines work in which it is the same on every node.
    starters_rank = starter.values.get(RANK) if starter else None
    if number and starters_rank and is_c10d and has_own_variables:
        if number.parse(parse_index) != starters_rank.get():
            warn(f"ignoring {number} for {starters_rank}, as the backend is c10d. Remove the flag.")
        number = None
    return _Claims(number, count, starter, is_c10d)


def _has_started_several(outer: Source | None) -> bool:
    if outer is None:
        return False
    size = outer.values.get(WORLD_SIZE)
    return size is None or size.get() > 1


def _refuse_conflict(outer: Source | None) -> None:
    """Refuse to take the nodes from variables that an image or `.env` may have left over."""
    resolution = current().resolution
    is_in_doubt = resolution.forced if outer is None else outer.launcher.is_plain
    if resolution.conflict and is_in_doubt:
        raise ConfigError(resolution.conflict)


def _check_count_against_starter(claims: _Claims) -> None:
    """A starter that numbers the nodes must have started as many as the user has asked for."""
    if claims.number or claims.starter is None or claims.starter.launcher.is_plain:
        return
    nodes = claims.nodes
    size = claims.starters_size
    if nodes and size and nodes.is_fixed and nodes.max != size.get():
        raise ConfigError(
            f"{claims.count} is at odds with {size}. Start mlenv run once on each node, as with "
            "srun --ntasks-per-node=1, or give each its --node-rank."
        )


def _numbered(claims: _Claims) -> Numbering | None:
    """Return the numbers of a node that has one of its own; None if it is the only node."""
    number, said_number = _own_number(claims)
    nodes = claims.nodes
    if nodes is None and claims.starters_size:
        nodes = NodeRange(claims.starters_size.get(), claims.starters_size.get())
    said_count = claims.count or claims.starters_size
    if nodes and nodes.is_fixed and number >= nodes.max:
        raise ConfigError(
            f"{said_number} must be below {said_count}, since counting starts at 0. "
            "Correct one of them."
        )
    if nodes == _ONE_NODE:
        return None

    starter = claims.starter
    is_from_starter = starter is not None and not (
        claims.number or claims.count or starter.per_node
    )
    if starter and is_from_starter:
        _refuse_several_on_this_node(starter)
    explanation = (
        f"mlenv run is started once on each node. It read {said_number} as this node's number, and "
        f"{said_count} as the number of nodes. If that is wrong, as where WORLD_SIZE counts all "
        "processes, pass --nnodes and --node-rank."
    )
    return Numbering(number, nodes, claims.is_c10d, starter, is_from_starter, explanation)


def _own_number(claims: _Claims) -> tuple[int, str]:
    """Return this node's number, and how to name it in a message."""
    if claims.number:
        return claims.number.parse(parse_index), str(claims.number)
    if claims.starters_rank:
        return claims.starters_rank.get(), str(claims.starters_rank)
    return 0, "no --node-rank, so 0,"


def _refuse_several_on_this_node(starter: Source) -> None:
    sharing = starter.values.get(LOCAL_WORLD_SIZE)
    if sharing and sharing.get() > 1:
        raise ConfigError(
            f"{sharing} says that this node runs mlenv run {sharing.get()} times. For one job, "
            "start it once on each node, as with srun --ntasks-per-node=1, or pass --nnodes to "
            "count each as a node. For independent jobs, pass --standalone."
        )
