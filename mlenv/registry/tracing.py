"""Getters inside `torch.compile`.

Torch cannot trace how a value is found. But when traced code reads an attribute of a module, torch
takes the result as a constant, and reads the attribute again before each later call. So a traced
getter reads an attribute that calls the real getter: the graph is compiled anew exactly when the
answer has changed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import cast

from mlenv.fields import T
from mlenv.registry.torch_group import is_compiling

_getters: dict[str, Callable[[], object]] = {}


@functools.cache
def _never_traced(name: str) -> Callable[[], object]:
    return cast("Callable[[], object]", sys.modules["torch.compiler"].disable(_getters[name]))


def _answer(name: str) -> object:
    if name not in _getters:
        raise AttributeError(name)
    return _never_traced(name)()


_answers = ModuleType(f"{__name__}.answers")
vars(_answers)["__getattr__"] = _answer


def guarded(get: Callable[[], T]) -> Callable[[], T]:
    """Return what traced code calls in place of `get`."""
    name = f"answer_{id(get)}"
    _getters[name] = get

    def traced() -> T:
        answer: T = getattr(_answers, name)
        return answer

    return traced


def traceable(get: Callable[[], T]) -> Callable[[], T]:
    """Let `torch.compile` call a getter whose answer cannot be cached."""
    traced = guarded(get)
    return functools.wraps(get)(lambda: traced() if is_compiling() else get())
