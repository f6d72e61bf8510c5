"""Putting variables back at the end of a `scoped()` block.

A snapshot from the block's start would be enough if blocks always nested. In threads and asyncio
tasks they need not: A begins, B begins, A ends, B ends. B's snapshot then holds A's values, and
would bring them back for good. So a block that ends also corrects the snapshot of each later one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator

from mlenv.core.fields import STANDARD_VARIABLES
from mlenv.registry.state import Snapshot, state
from mlenv.registry.writes import Writes, held


class _Block:
    """A block that has begun and not ended."""

    def __init__(self, assigned: Collection[str], restores_all: bool) -> None:
        self.assigned = assigned
        self.restores_all = restores_all
        self.before = state.snapshot()

    def variables(self) -> set[str]:
        """Return the variables to put back if the block ends now."""
        if not self.restores_all:
            return set(self.assigned)
        earlier = self.before.data.writes
        writes = held(state.data.writes, os.environ)
        written_inside = [name for name, write in writes.items() if write is not earlier.get(name)]
        return {*self.assigned, *STANDARD_VARIABLES, *written_inside}

    def revert(self, snapshot: Snapshot, variables: Collection[str]) -> Snapshot:
        """Return `snapshot`, with `variables` as they were before this block."""
        old = self.before.data

        def reverted(writes: Writes, earlier: Writes) -> Writes:
            kept = {name: write for name, write in writes.items() if name not in variables}
            return kept | {name: write for name, write in earlier.items() if name in variables}

        data = snapshot.data._replace(
            writes=reverted(snapshot.data.writes, old.writes),
            exports=reverted(snapshot.data.exports, old.exports),
        )
        if self.restores_all:
            data = data._replace(dotenv=old.dotenv)
        texts = {name: self.before.environ.texts.get(name) for name in variables}
        return Snapshot(data, snapshot.environ.changed(texts))


_open_blocks: list[_Block] = []  # oldest first; the state's lock guards it


@contextlib.contextmanager
def scope(assigned: Collection[str], *, restores_all: bool) -> Iterator[None]:
    """Put variables back after a block.

    Args:
        assigned: the variables that the block begins by assigning.
        restores_all: whether to put back the standard variables too, and to undo every setter and
            `load_dotenv()` inside the block.
    """
    with state.lock:
        block = _Block(assigned, restores_all)
        _open_blocks.append(block)
    try:
        yield
    finally:
        with state.lock:
            _end(block)


def _end(block: _Block) -> None:
    variables = block.variables()
    for later in _open_blocks[_open_blocks.index(block) + 1 :]:
        later.before = block.revert(later.before, variables)
        variables -= set(later.assigned)  # these keep that block's values, until it ends
    _open_blocks.remove(block)
    reverted = block.revert(state.snapshot(), variables)
    state.restore(reverted, variables)
    state.commit(reverted.data)
