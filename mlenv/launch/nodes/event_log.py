"""The job's log in torch's store: a key for each event, which only one node can be first to set."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mlenv.launch.nodes.events import JobEvent, decode, encode

if TYPE_CHECKING:
    import torch.distributed as dist


class EventLog:
    """One node's view of the log, which reads as far as it is asked to."""

    def __init__(self, store: dist.Store, apply: Callable[[JobEvent], None]) -> None:
        """`apply` gets every event once, in the log's order, this node's own included."""
        self._store = store
        self._apply = apply
        self._length = 0  # as far as it has been read

    def catch_up(self) -> None:
        while self._store.check([self._next_key()]):
            self._take(self._store.get(self._next_key()))

    def append_if_current(self, event: JobEvent) -> bool:
        """Append `event` unless the log has grown, in which case it may no longer be due."""
        text = encode(event)
        first = self._store.compare_set(self._next_key(), "", text)
        self._take(first)
        return first == text.encode()

    def append(self, event: JobEvent) -> None:
        """Append `event` after whatever the other nodes have been quicker with."""
        while not self.append_if_current(event):
            pass

    def _next_key(self) -> str:
        return f"event/{self._length}"

    def _take(self, text: bytes) -> None:
        event = decode(text)
        self._length += 1
        self._apply(event)
