"""The cache in front of each getter."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Generic

from mlenv.core.fields import T
from mlenv.registry.compiling import for_tracing, is_compiling
from mlenv.registry.current import current
from mlenv.registry.state import state


def watch_everything() -> Callable[[], bool]:
    return current().is_current


def watch_variable(name: str) -> Callable[[], bool]:
    """Watch a field that no launcher has a say in, as quickly in any size of environment."""
    now = current()
    if any(file.may_expand(name) for file in now.dotenv.found.files):
        return now.is_current
    data, text = now.data, now.texts.get(name)
    return lambda: state.data is data and os.environ.get(name) == text


class _Memo(Generic[T]):
    last: tuple[Callable[[], bool], T] | None = None


def getter(
    compute: Callable[[], T], watch: Callable[[], Callable[[], bool]] = watch_everything
) -> Callable[[], T]:
    """Keep the answer of `compute` until something changes, and let `torch.compile` call it."""
    memo = _Memo[T]()

    @functools.wraps(compute)
    def get() -> T:
        if is_compiling():
            return traced()
        last = memo.last
        if last is None or not last[0]():
            last = memo.last = watch(), compute()
        return last[1]

    traced = for_tracing(get)
    return get
