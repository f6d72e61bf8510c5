"""The arguments and settings of `init()`, checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import NamedTuple

from mlenv.core import fields
from mlenv.core.fields import Field, T
from mlenv.core.values import Value
from mlenv.errors import ConfigError, call_site
from mlenv.registry.current import current

DEFAULT_RENDEZVOUS_TIMEOUT = 600.0
DEFAULT_STALL_WARNING = 120.0
TORCHS_TIMEOUT = 1800.0
LIMIT_FIELDS = (fields.STALL_WARNING, fields.STALL_LIMIT, fields.PROGRESS_LIMIT)
_REFUSED = {
    "rank": "set_rank()",
    "world_size": "set_world_size()",
    "init_method": "set_init_method()",
    "store": "init_process_group(store=...), whose group init() adopts,",
}


class Limits(NamedTuple):
    """The watch's times in seconds, each infinite for never."""

    stall_warning: float
    stall_limit: float
    progress_limit: float

    @property
    def first_report(self) -> float:
        """How long a wait may last in silence."""
        return min(self.stall_warning, self.stall_limit)


NO_LIMITS = Limits(math.inf, math.inf, math.inf)
_ReadSetting = Callable[[Field[float]], "Value[float] | None"]


def _limit_from(read: _ReadSetting, field: Field[float]) -> float:
    setting = read(field)
    if setting is None:
        return DEFAULT_STALL_WARNING if field is fields.STALL_WARNING else math.inf
    return setting.get() or math.inf


def limits_from(read: _ReadSetting) -> Limits:
    """Return the limits as the variables have them."""
    return Limits(*(_limit_from(read, field) for field in LIMIT_FIELDS))


class Options(NamedTuple):
    """The arguments of `init()`. A time is in seconds, or None if it was left out."""

    backend: str | None
    device: object
    timeout: float | None
    rendezvous_timeout: float | None
    stall_warning: float | None
    stall_limit: float | None
    progress_limit: float | None
    for_torch: Mapping[str, object]  # the other arguments of `init_process_group`

    def limits(self, earlier: Limits | None = None) -> Limits:
        """Return the watch's times. For one that is left out, the earlier holds, or the setting."""
        arguments = (self.stall_warning, self.stall_limit, self.progress_limit)
        times = []
        for position, argument in enumerate(arguments):
            if argument is not None:
                times.append(argument)
            elif earlier is not None:
                times.append(earlier[position])
            else:
                times.append(_limit_from(current().setting, LIMIT_FIELDS[position]))
        return Limits(*times)


def _setting(field: Field[T], default: T) -> T:
    setting = current().setting(field)
    return setting.get() if setting else default


def for_torch(kwargs: Mapping[str, object]) -> Mapping[str, object]:
    """Return the arguments for `init_process_group`, unless one would bypass the registry."""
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
    """Return a time argument in seconds, where zero means never and gives infinity."""
    is_zero = time is not False and time in (0, timedelta(0))
    return math.inf if is_zero else seconds(name, time)


def rendezvous_seconds(default: float = DEFAULT_RENDEZVOUS_TIMEOUT) -> float:
    return _setting(fields.RENDEZVOUS_TIMEOUT, default)


def watch_enabled() -> bool:
    return _setting(fields.WATCH, True)


def roll_call_enabled() -> bool:
    return _setting(fields.ROLL_CALL, True)
