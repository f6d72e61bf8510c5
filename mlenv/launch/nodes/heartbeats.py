"""Telling whether another node is still there.

A node that has died sends nothing, but neither does one that is stopped or cut off for a while. A
timeout on the wall clock cannot tell them apart, and would also fire on every node at once when a
suspended job goes on, or when the store has been slow.

So there are two tests. Heartbeats find the nodes that are *silent*, and measure time in the
observer's own beats, which stand still whenever it could not have heard. A probe then asks the
silent node's kernel whether the process is *dead*.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlenv.core.fields import is_loopback
from mlenv.launch.nodes.events import NodeProfile

if TYPE_CHECKING:
    import torch.distributed as dist

_LONGEST_INTERVAL = 1.0
_FEWEST_BEATS_IN_KEEP_ALIVE = 5
_BEATS_TO_DOUBT = 2  # one may be missed only because two nodes' beats are out of step


@dataclass
class _LastHeard:
    count: bytes  # the other node's
    own_beats: int  # when that count was first seen


class Heartbeats:
    """Counts up this node's key in the store, and watches those of the others."""

    def __init__(self, store: dist.Store, own_id: str, keep_alive: float) -> None:
        self._store = store
        self._own_id = own_id
        self._keep_alive = keep_alive
        self.interval = min(_LONGEST_INTERVAL, keep_alive / _FEWEST_BEATS_IN_KEEP_ALIVE)
        self._own_beats = 0
        self._next_beat = 0.0
        self._last_heard: dict[str, _LastHeard] = {}

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_beat

    def beat(self) -> None:
        self._store.add(_key(self._own_id), 1)
        self._own_beats += 1
        self._next_beat = time.monotonic() + self.interval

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
            if missed * self.interval > self._keep_alive:
                silent.append(node)
        return silent

    def silent_since(self, node: str) -> float:
        """Return the Unix time of the last heartbeat of a node that was found silent."""
        missed = self._own_beats - self._last_heard[node].own_beats
        return time.time() - missed * self.interval

    def _missed_beats(self, node: str) -> int:
        """Return how often this node has beaten since the count of `node` last changed."""
        count = self._store.get(_key(node))
        last = self._last_heard.get(node)
        if last is None or last.count != count:
            self._last_heard[node] = _LastHeard(count, self._own_beats)
            return 0
        return self._own_beats - last.own_beats


def _key(node: str) -> str:
    return f"heartbeat/{node}"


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
