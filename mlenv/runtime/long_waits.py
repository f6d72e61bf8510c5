"""Waits that are meant to be long, and so are neither a stall nor bound by a timeout."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Literal

from mlenv.runtime.messages import Arrived, Goodbye, Release
from mlenv.runtime.monitor import Coordinator, Monitor

Awaited = Literal["master", "local masters", "all"]


class Waiter:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._turn = self._released = 0
        self._news = threading.Event()

    def wait(self, awaited: Awaited) -> None:
        """Return once those ranks have called this too, or any rank has gone."""
        self._turn += 1
        self._monitor.send(Arrived(self._turn, awaited))
        while self._released < self._turn and not self._monitor.leaders_goodbye:
            self._news.wait(1)
            self._news.clear()

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, Release):
            self._released = max(self._released, message.turn)
        if isinstance(message, Release | Goodbye):
            self._news.set()

    def tick(self) -> None:
        pass


class Releases:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._turns: dict[int, int] = defaultdict(int)  # each rank's latest
        self._released = 0
        self._open: Arrived | None = None

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, Arrived):
            self._turns[rank] = message.turn
            if message.turn > self._released:
                self._open = message
            else:
                self._coordinator.send(rank, Release(message.turn))

    def tick(self) -> None:
        coordinator, wait = self._coordinator, self._open
        if wait is None:
            return
        ranks = {
            "master": [0],
            "local masters": [
                r for r, hello in coordinator.hellos.items() if hello.is_local_master
            ],
        }.get(wait.awaited, range(coordinator.size))
        are_known = len(coordinator.hellos) == coordinator.size
        if coordinator.gone or (are_known and all(self._turns[r] >= wait.turn for r in ranks)):
            self._released, self._open = wait.turn, None
            coordinator.broadcast(Release(wait.turn))
