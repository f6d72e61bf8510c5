"""What only rank 0 should do: run a function, print, and log below the level of warnings."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from mlenv.errors import ConfigError, NotSetError, call_site
from mlenv.registry.getters import get_rank, is_local_master, is_master

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@overload
def master_only(
    function: Callable[_Parameters, _Result], *, local: bool = False
) -> Callable[_Parameters, _Result | None]: ...
@overload
def master_only(
    *, local: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result | None]]: ...
def master_only(
    function: Callable[..., object] | None = None, *, local: bool = False
) -> Callable[..., object]:
    """Decorate a function so that it runs only on rank 0, and returns None on the others.

    The others do not wait for it, so it must call no collective. The rank is read at each call.

    Args:
        function: What to decorate. Leave it out to pass `local`.
        local: Run it on each node's local rank 0.

    Raises:
        ConfigError: `function` cannot be called, as in `@master_only(True)`.

    Example:
        @env.master_only
        def save(model):
            torch.save(model.state_dict(), "model.pt")
    """
    if function is None:
        return functools.partial(master_only, local=local)
    if not callable(function):
        raise ConfigError(
            f"master_only({function!r}) at {call_site()} got no function. Write @master_only or "
            "@master_only(local=True)."
        )

    @functools.wraps(function)
    def on_rank_0(*args: object, **kwargs: object) -> object:
        is_chosen = is_local_master() if local else is_master()
        return function(*args, **kwargs) if is_chosen else None

    return on_rank_0


def print_master(*args: object, **kwargs: Any) -> None:
    """Print on rank 0, and in a process that cannot tell whether it is that rank.

    Args:
        *args: As for `print()`.
        **kwargs: As for `print()`.

    Example:
        env.print_master(f"step {step}: loss {loss:.3f}")
    """
    try:
        may_be_master = is_master()
    except (ConfigError, NotSetError):
        may_be_master = True  # a line that comes twice does less harm than a lost one
    if may_be_master:
        print(*args, **kwargs)


def _rank() -> int | None:
    """Return the rank, or None if it is in doubt, which is when the log is needed most."""
    try:
        return get_rank()
    except (ConfigError, NotSetError):
        return None


class RankFilter(logging.Filter):
    """A logging filter that passes all records on one rank, and warnings and above on the others.

    It sets `record.rank`, for `%(rank)s` in a format. A process that cannot tell its rank passes
    all records, as rank `?`.

    Args:
        rank: The rank that passes all. With None, every rank does.

    Example:
        handler.addFilter(env.RankFilter())
    """

    def __init__(self, rank: int | None = 0) -> None:
        super().__init__()
        self.__rank = rank

    def filter(self, record: logging.LogRecord) -> bool:
        rank = _rank()  # for each record, since the rank may be set after logging is
        record.rank = "?" if rank is None else rank
        passes_all = rank is None or self.__rank in (None, rank)
        return passes_all or record.levelno >= logging.WARNING


class _RankHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """A class of its own, so that a later `configure_logging()` finds and replaces it."""


def _writes_to_console(handler: logging.Handler) -> bool:
    """Tell whether each line would show twice beside it, as beside that of `basicConfig()`."""
    if not isinstance(handler, logging.StreamHandler) or isinstance(handler, logging.FileHandler):
        return False
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, _RankHandler) or handler.stream in consoles


def configure_logging(level: int | str = logging.INFO, *, all_ranks: bool = False) -> None:
    """Give the root logger one rank-prefixed console handler, in place of any that it has.

    Handlers that write elsewhere, as to a file, stay.

    Args:
        level: The root logger's level, such as `logging.DEBUG` or `"DEBUG"`.
        all_ranks: Show that level on every rank. By default, others than rank 0 show only
            warnings and above.

    Raises:
        ConfigError: `level` is no log level.

    Example:
        env.configure_logging()
        logging.info("loaded")  # [rank 0] 2026-03-02 04:11:52,120 INFO root: loaded
    """
    root = logging.getLogger()
    try:
        root.setLevel(level)
    except (TypeError, ValueError):
        raise ConfigError(
            f"level={level!r} (from configure_logging) is no log level. Use one like 'INFO'."
        ) from None
    handler = _RankHandler()
    handler.addFilter(RankFilter(None if all_ranks else 0))
    handler.setFormatter(
        logging.Formatter("[rank %(rank)s] %(asctime)s %(levelname)s %(name)s: %(message)s")
    )
    for earlier in list(filter(_writes_to_console, root.handlers)):
        root.removeHandler(earlier)
    root.addHandler(handler)
