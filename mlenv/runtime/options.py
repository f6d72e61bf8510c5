"""The arguments and settings of `init()`, checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from mlenv.core import fields
from mlenv.core.fields import Field, T
from mlenv.errors import ConfigError, call_site
from mlenv.registry.current import current

DEFAULT_RENDEZVOUS_TIMEOUT = 600.0
TORCHS_TIMEOUT = 1800.0
_REFUSED = {
    "rank": "set_rank()",
    "world_size": "set_world_size()",
    "init_method": "set_init_method()",
    "store": "init_process_group(store=...), whose group init() adopts,",
}


class StallTimes(NamedTuple):
    """Seconds until a report and until the exit; infinite for never."""

    warning: float
    limit: float


class Options(NamedTuple):
    backend: str | None
    device: object
    timeout: float | None
    rendezvous_timeout: float | None
    stall_warning: float | None
    stall_limit: float | None
    for_torch: Mapping[str, object]  # the other arguments of `init_process_group`

    def stall_times(self, earlier: StallTimes | None = None) -> StallTimes:
        """Where an argument is left out, the earlier time holds, or else the setting."""
        warning, limit = self.stall_warning, self.stall_limit
        if earlier:
            return StallTimes(warning or earlier.warning, limit or earlier.limit)
        warning = warning or _setting(fields.STALL_WARNING, 120)
        limit = limit or _setting(fields.STALL_LIMIT, 0)
        return StallTimes(warning or math.inf, limit or math.inf)


def _setting(field: Field[T], default: T) -> T:
    setting = current().setting(field)
    return setting.get() if setting else default


def for_torch(kwargs: Mapping[str, object]) -> Mapping[str, object]:
    for name, replacement in _REFUSED.items():
        if name in kwargs:
            raise ConfigError(
                f"init({name}={kwargs[name]!r}) at {call_site()} is refused: the getters would "
                f"not know of it. Call {replacement} before init()."
            )
    return kwargs


def seconds(name: str, time: object) -> float | None:
    """Return a time argument in seconds."""
    if time is None:
        return None
    count = time.total_seconds() if isinstance(time, timedelta) else time
    if isinstance(count, bool) or not isinstance(count, int | float) or not 0 < count < math.inf:
        raise ConfigError(
            f"{name}={time!r} (from {call_site()}) is not a time. "
            "Pass a positive number of seconds or a timedelta."
        )
    return min(float(count), fields.LONGEST_WAIT)


def seconds_or_never(name: str, time: object) -> float | None:
    return math.inf if time is not False and time in (0, timedelta(0)) else seconds(name, time)


def rendezvous_seconds(default: float = DEFAULT_RENDEZVOUS_TIMEOUT) -> float:
    return _setting(fields.RENDEZVOUS_TIMEOUT, default)


def roll_call_enabled() -> bool:
    return _setting(fields.ROLL_CALL, True)
