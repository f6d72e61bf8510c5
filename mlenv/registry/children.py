"""Telling a rank from its child, such as a DataLoader worker, whose getters say the same."""

from __future__ import annotations

import os

from mlenv.core.fields import ENDPOINT, WORLD
from mlenv.errors import ConfigError
from mlenv.registry.checks import sound_values
from mlenv.registry.current import current
from mlenv.registry.state import state, world_variables
from mlenv.registry.torch_bridge import default_group
from mlenv.registry.writes import held


def is_child_of_rank() -> bool:
    """Tell whether this process was started by a rank, and still has that rank's identity.

    A child that has been given a world of its own, as by `set_dist()`, is a rank itself.
    """
    if state.session is not None:
        return False
    written = held(state.data.writes, os.environ)
    if any(field.variable in written for field in WORLD):
        return False
    try:
        return _has_parents_identity()
    except ConfigError:
        return False  # the parent's was valid


def _has_parents_identity() -> bool:
    parent = state.parent
    if parent.session is not None:  # forked after `init()`
        ours = sound_values(current().resolution).only((*WORLD, *ENDPOINT))
        theirs = parent.session.context
        return all(value.get() == getattr(theirs, value.field.name) for value in ours)
    if parent.group is not None and parent.group is default_group():  # forked with a plain group
        return world_variables() == parent.world
    # A fresh interpreter knows of its parent only through MLENV_EXPORTED.
    return current().resolution.parents_note.init.get("pid") not in (None, str(os.getpid()))
