"""Checks for a node that is about to run alone, because nothing has given a number of nodes.

If it was meant to be one of several, each would train a model of its own, and nothing would fail.
"""

from __future__ import annotations

import os

from mlenv.core.fields import parse_index
from mlenv.detection.base import Source
from mlenv.detection.torchrun import NODE_COUNT
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Given
from mlenv.registry.checks import check_launcher
from mlenv.registry.current import current
from mlenv.registry.dotenv_keys import Keys
from mlenv.registry.state import state

_TO_RUN_ALONE = "or --standalone to run alone"
_TEXT_FOR_ONE_NODE = {NODE_COUNT: "1", "NODE_RANK": "0", "PET_NNODES": "1", "PET_NODE_RANK": "0"}


def refuse_signs_of_other_nodes(number: Given | None, outer: Source | None) -> None:
    """Raise if a flag, a variable or `.env` speaks of other nodes. `number` is this node's."""
    if number and number.parse(parse_index) > 0:
        raise ConfigError(f"{number} is one of several nodes, but of how many? Add --nnodes.")
    count = Given.of_variable(NODE_COUNT)
    if count and count.text != "1":
        raise ConfigError(
            f"{count} is set, but nothing gives this node's number. Pass --nnodes and --node-rank, "
            f"{_TO_RUN_ALONE}."
        )
    if count is None:
        _refuse_nodes_in_dotenv()
    if outer:
        return  # it has started only this process, and so explains the other variables

    resolution = current().resolution
    check_launcher(resolution)
    _refuse_node_rank_variable(has_count=count is not None)
    for source in resolution.launchers:
        if source.has_idle_nodes and source.advice:
            warn(source.advice)


def _refuse_nodes_in_dotenv() -> None:
    keys = Keys(state.dotenv(), os.environ)
    found = []
    for key, text_for_one_node in _TEXT_FOR_ONE_NODE.items():
        entry = keys.entry(key)
        if entry is None or Given.of_variable(key):
            continue
        text = (entry.text or "").strip()
        if text not in ("", text_for_one_node) or (entry.text is None and entry.problem):
            # Only a number is shown, since a broken line may hold another key's value.
            shown = f"{key}={text}" if text.isdigit() else key
            found.append(f"{shown} (from {entry.source})")
    if found:
        raise ConfigError(
            f"{' and '.join(found)}: mlenv run takes no nodes from .env, which they may share. "
            f"Export the variables, or pass --nnodes and --node-rank, {_TO_RUN_ALONE}."
        )


def _refuse_node_rank_variable(*, has_count: bool) -> None:
    number = Given.of_variable("NODE_RANK")
    if number is None:
        return
    size = Given.of_variable("WORLD_SIZE")
    if size and size.text != "1":
        raise ConfigError(
            f"{number} does not tell mlenv run how many nodes there are, since {size} may count "
            "nodes or processes. Pass --nnodes."
        )
    if number.parse(parse_index) > 0 and not has_count:
        raise ConfigError(
            f"{number} is one of several nodes, but of how many? Add --nnodes, {_TO_RUN_ALONE}."
        )
