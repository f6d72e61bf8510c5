"""Checks the arguments and settings of `init()`."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

from mlenv.core.fields import RENDEZVOUS_TIMEOUT, ROLL_CALL
from mlenv.core.parsers import LONGEST_WAIT
from mlenv.errors import ConfigError, call_site
from mlenv.registry.current import current

DEFAULT_RENDEZVOUS_TIMEOUT = 600.0
_REFUSED = {
    "rank": "set_rank()",
    "world_size": "set_world_size()",
    "init_method": "set_init_method()",
    "store": "init_process_group(store=...), whose group init() adopts,",
}


def refuse_topology_arguments(kwargs: Mapping[str, object]) -> None:
    for name, replacement in _REFUSED.items():
        if name in kwargs:
            raise ConfigError(
                f"init({name}={kwargs[name]!r}) at {call_site()} is refused: the getters would "
                f"not know of it. Call {replacement} before init()."
            )


def seconds(name: str, time: object) -> float | None:
    """Return a time argument in seconds."""
    if time is None:
        return None
    count = time.total_seconds() if isinstance(time, timedelta) else time
    if (
        isinstance(count, bool)
        or not isinstance(count, int | float)
        or not 0 < count < float("inf")
    ):
        raise ConfigError(
            f"{name}={time!r} (from {call_site()}) is not a time. "
            "Pass a positive number of seconds or a timedelta."
        )
    return min(float(count), LONGEST_WAIT)


def rendezvous_seconds(default: float = DEFAULT_RENDEZVOUS_TIMEOUT) -> float:
    setting = current().setting(RENDEZVOUS_TIMEOUT)
    return setting.get() if setting else default


def roll_call_enabled() -> bool:
    setting = current().setting(ROLL_CALL)
    return setting is None or setting.get()
