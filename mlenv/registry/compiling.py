"""Letting code under `torch.compile` call a getter."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules
from types import ModuleType

from mlenv.core.fields import T


def is_compiling() -> bool:
    """Tell whether `torch.compile` is tracing the caller."""
    try:
        return "torch.compiler" in modules and modules["torch.compiler"].is_dynamo_compiling()
    except AttributeError:  # it is still being imported
        return False


def for_tracing(get: Callable[[], T]) -> Callable[[], T]:
    """Return what traced code calls in place of `get`, which torch cannot trace.

    When traced code reads a module's attribute, torch takes the result as a constant, and reads
    the attribute again before each later call. Here that calls the real getter, so the graph is
    compiled anew exactly when the answer has changed.
    """
    never_traced = functools.cache(lambda: modules["torch.compiler"].disable(get))

    def attribute(name: str) -> object:
        if name != "answer":
            raise AttributeError(name)
        return never_traced()()

    holder = ModuleType(f"{__name__}.holder")
    vars(holder)["__getattr__"] = attribute
    return lambda: holder.answer


def traceable(get: Callable[[], T]) -> Callable[[], T]:
    """Let `torch.compile` call a getter whose answer cannot be cached."""
    traced = for_tracing(get)
    return functools.wraps(get)(lambda: traced() if is_compiling() else get())
