"""The settings of `--rdzv-conf`, with the names and defaults that torchrun gives them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from mlenv.core.fields import T, parse_seconds, parse_switch
from mlenv.errors import warn
from mlenv.launch.flags import Given
from mlenv.runtime.options import rendezvous_seconds

_KEYS = (
    "timeout",
    "join_timeout",
    "read_timeout",
    "is_host",
    "store_type",
    "use_libuv",
    "last_call_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
)


class RendezvousConf:
    """A value is parsed only when it is asked for, so a job of one node ignores most of them."""

    def __init__(self, given: Given | None) -> None:
        self._values: dict[str, Given] = {}
        if given is None:
            return
        for pair in given.text.split(","):
            key, _, text = map(str.strip, pair.partition("="))
            if key in _KEYS:
                self._values[key] = dataclasses.replace(given, text=text)
            else:
                warn(f"ignoring {key!r} in {given}, as torchrun does. Use {', '.join(_KEYS)}.")

    def join_timeout(self) -> float:
        """Return how long the nodes wait for each other."""
        return self._seconds("join_timeout") or self._seconds("timeout") or rendezvous_seconds()

    def read_timeout(self) -> float:
        """Return how long the endpoint may take to answer."""
        return self._seconds("read_timeout") or 60

    def last_call(self) -> float:
        """Return how long a range waits for more nodes, once it has enough."""
        return self._seconds("last_call_timeout") or 30

    def keep_alive(self) -> float:
        """Return how long a node may be silent."""
        interval = self._seconds("keep_alive_interval") or 5
        attempts = self._seconds("keep_alive_max_attempt") or 3
        return interval * attempts

    def is_host(self) -> bool | None:
        return self._parse("is_host", _parse_truth)

    def use_libuv(self) -> bool | None:
        return self._parse("use_libuv", _parse_truth)

    def is_file_store(self) -> bool:
        return self._parse("store_type", _parse_store_type) == "file"

    def check_unused(self) -> None:
        """Refuse a bad value of the settings that have no effect here, as torchrun would."""
        self._seconds("close_timeout")
        self._seconds("heartbeat_timeout")

    def _seconds(self, key: str) -> float | None:
        return self._parse(key, parse_seconds)

    def _parse(self, key: str, parse: Callable[[str], T]) -> T | None:
        given = self._values.get(key)
        return given.parse(parse) if given else None


def _parse_truth(text: str) -> bool:
    short = {"t": "1", "y": "1", "f": "0", "n": "0"}  # torch takes these too
    return parse_switch(short.get(text.lower(), text))


def _parse_store_type(text: str) -> str:
    if text.lower() not in ("tcp", "file"):
        raise ValueError("is no store_type. Use tcp or file")
    return text.lower()
