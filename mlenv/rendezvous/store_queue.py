"""A queue of messages in torch's store, with many writers and one reader.

A writer draws the next number from a counter, and then writes its message under that number. It may
die between the two, and the store's `get` would wait for ever, so the reader checks first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlenv.core.wire import Message, encode

if TYPE_CHECKING:
    from torch.distributed import Store

BATCH = 512  # keys in one call to the store


class StoreQueue:
    """The keys of one queue: a counter, and for each number one for a message and its answer."""

    def __init__(self, prefix: str) -> None:
        self.counter = f"{prefix}/count"
        self._prefix = prefix

    def message_key(self, number: int) -> str:
        return f"{self._prefix}/in/{number}"

    def answer_key(self, number: int) -> str:
        return f"{self._prefix}/out/{number}"

    def length(self, store: Store) -> int:
        """Return the last number that was drawn. The first is 1."""
        return store.add(self.counter, 0)

    def post(self, store: Store, message: Message) -> int:
        """Append `message`, and return its number."""
        number = store.add(self.counter, 1)
        store.set(self.message_key(number), encode(message))
        return number


class QueueReader:
    """Reads the messages of a queue after the number `last_seen`, and never waits for one."""

    def __init__(self, store: Store, queue: StoreQueue, last_seen: int = 0) -> None:
        self._store = store
        self._queue = queue
        self._last_seen = last_seen
        self._unwritten: list[int] = []  # numbers that were drawn, and had no message yet

    def is_behind(self) -> bool:
        """Tell whether a number has been drawn since the last `read()`."""
        return self._queue.length(self._store) > self._last_seen

    def read(self) -> dict[int, bytes]:
        """Return a batch of the messages that are new, by number."""
        last = min(self._queue.length(self._store), self._last_seen + BATCH)
        numbers = [*self._unwritten, *range(self._last_seen + 1, last + 1)]
        self._last_seen = max(last, self._last_seen)

        written = self._written(numbers)
        self._unwritten = sorted(set(numbers) - set(written))[-BATCH:]
        if not written:
            return {}
        return dict(zip(written, self._store.multi_get(self._keys(written)), strict=True))

    def _written(self, numbers: list[int]) -> list[int]:
        """Return those that have a message. Few lack one, so halving takes few calls."""
        if not numbers or self._store.check(self._keys(numbers)):
            return numbers
        if len(numbers) == 1:
            return []
        half = len(numbers) // 2
        return self._written(numbers[:half]) + self._written(numbers[half:])

    def _keys(self, numbers: list[int]) -> list[str]:
        return [self._queue.message_key(number) for number in numbers]
