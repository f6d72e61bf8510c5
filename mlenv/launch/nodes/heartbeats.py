"""Telling whether another node is still there."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mlenv.core.fields import is_loopback
from mlenv.launch.nodes.events import NodeProfile

if TYPE_CHECKING:
    import torch.distributed as dist

_BEATS_IN_KEEP_ALIVE = 5  # at least
_BEATS_TO_DOUBT = 2


class Heartbeats:
    """Each node counts up a key of its own.

    Time is measured in this node's own beats. So it stands still while the node is suspended or the
    store does not answer, and no clocks need to agree.
    """

    def __init__(self, store: dist.Store, token: str, keep_alive: float) -> None:
        self._store = store
        self._token = token
        self.interval = min(1.0, keep_alive / _BEATS_IN_KEEP_ALIVE)
        self._beats_to_be_silent = keep_alive / self.interval
        self._beats = 0
        self._next_beat = 0.0
        self._last_count: dict[str, bytes] = {}
        self._last_seen: dict[str, int] = {}

    def beat_if_due(self) -> bool:
        if time.monotonic() < self._next_beat:
            return False
        self._store.add(f"heartbeat/{self._token}", 1)
        self._beats += 1
        self._next_beat = time.monotonic() + self.interval
        return True

    def find_silent(self, nodes: Iterable[str]) -> list[str]:
        """Return those that have sent no heartbeat for the keep-alive time.

        The search ends at the first node that beats, which watches those after it. If each node
        watched all, the store's load would grow with the square of their number.
        """
        silent = []
        for node in nodes:
            missed = self._missed_beats(node)
            if missed < _BEATS_TO_DOUBT:
                break
            if missed > self._beats_to_be_silent:
                silent.append(node)
        return silent

    def _missed_beats(self, node: str) -> int:
        count = self._store.get(f"heartbeat/{node}")
        if count != self._last_count.get(node):
            self._last_count[node] = count
            self._last_seen[node] = self._beats
        return self._beats - self._last_seen[node]


def listen_for_probes(address: str) -> socket.socket | None:
    """Open a port at which nothing is ever read. The kernel answers while this process lives."""
    with contextlib.suppress(OSError, ValueError):
        is_v6 = ipaddress.ip_address(address).version == 6
        family = socket.AF_INET6 if is_v6 else socket.AF_INET
        return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    return None


def is_dead(node: NodeProfile, seconds: float) -> bool:
    """Tell whether the machine of a silent node says that its process is gone.

    Silence proves less. The process may be stopped or slow, or the network that the launchers use
    may be down for a while, and its ranks may be healthy all the same.
    """
    is_out_of_reach = is_loopback(node.probe_address) and node.host != socket.gethostname()
    if is_out_of_reach or not node.probe_port:
        return False
    try:
        ipaddress.ip_address(node.probe_address)  # it comes from the store, and is not looked up
        socket.create_connection((node.probe_address, node.probe_port), seconds).close()
    except (OSError, ValueError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False
