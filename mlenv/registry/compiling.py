"""Letting code under `torch.compile` call a getter.

Torch cannot trace a getter, which takes locks and reads files. Hiding the getter with
`torch.compiler.disable` breaks the graph at each call. Declaring its result a constant keeps the
graph whole, but the compiled code then keeps the old answer after a setter or a new `init()`.

When traced code reads an attribute of a module, however, torch takes the result as a constant, and
guards it by reading the attribute again before each later run. So traced code reads the attribute
of a made-up module, whose `__getattr__` calls the real getter. The graph stays whole, and is
compiled anew exactly when the answer has changed.
"""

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
    """Return what traced code calls in place of `get`."""

    hidden_from_torch: Callable[[], T] | None = None

    def attribute(name: str) -> object:
        nonlocal hidden_from_torch
        if name != "answer":
            raise AttributeError(name)
        hidden_from_torch = hidden_from_torch or modules["torch.compiler"].disable(get)
        return hidden_from_torch()

    holder = ModuleType(f"{__name__}.holder")
    vars(holder)["__getattr__"] = attribute
    return lambda: holder.answer


def traceable(get: Callable[[], T]) -> Callable[[], T]:
    """Let `torch.compile` call a getter whose answer cannot be cached."""
    traced = for_tracing(get)

    @functools.wraps(get)
    def wrapper() -> T:
        return traced() if is_compiling() else get()

    return wrapper
