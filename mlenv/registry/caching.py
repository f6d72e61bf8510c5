"""The cache in front of each getter, which a training loop may call at every step."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Generic

from mlenv.core.fields import T
from mlenv.registry.compiling import for_tracing, is_compiling
from mlenv.registry.current import current
from mlenv.registry.state import state

# Tells whether an answer still holds. It is made just before the answer is worked out.
Check = Callable[[], bool]


def _check_everything() -> Check:
    """Return the check for an answer that may depend on any variable, or on torch's group."""
    return current().is_current


def check_variable(name: str) -> Check:
    """Return the check for a user's variable, which is as quick in any size of environment."""
    now = current()
    if any(file.may_expand(name) for file in now.dotenv.files):
        return now.is_current
    data = now.data
    text = now.environ.texts.get(name)
    return lambda: state.data is data and os.environ.get(name) == text


class _Cache(Generic[T]):
    """Holds the last answer. A closure's variable would not do, since torch may guard on that."""

    last: tuple[Check, T] | None = None  # one object, so that no thread sees half of a new pair


def getter(compute: Callable[[], T]) -> Callable[[], T]:
    """Keep the answer of `compute` until something changes, and let `torch.compile` call it."""
    return functools.wraps(compute)(cached(compute, _check_everything))


def cached(compute: Callable[[], T], new_check: Callable[[], Check]) -> Callable[[], T]:
    """Return `compute`, with its answer kept for as long as a check from `new_check` passes."""
    cache: _Cache[T] = _Cache()

    def get() -> T:
        if is_compiling():
            return traced()
        if cache.last is not None:
            still_holds, answer = cache.last
            if still_holds():
                return answer
        check = new_check()
        answer = compute()
        cache.last = (check, answer)
        return answer

    traced = for_tracing(get)
    return get
