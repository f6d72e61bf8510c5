"""Keeps the caller's `torch.compile` and default device out of a call.

The problem: Dynamo traces into whatever a compiled function calls, and after a graph break it
compiles each frame that runs below. In ours it warns, or fails.

What does not work: `@torch.compiler.disable` imports torch and its compiler, which takes seconds.
Asking `is_compiling()` misses the case in which Dynamo has passed over our frame, but still
compiles those below it.

The solution: once anybody has imported the compiler, every call goes through one disabled
function. It is handed a closure, so that Dynamo does not look at the arguments, and does not
compile our frame anew for each form that they take.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, Protocol

from mlenv.core.fields import T
from mlenv.runtime import torch

P = ParamSpec("P")


class _Runner(Protocol):
    def __call__(self, call: Callable[[], T]) -> T: ...


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Make a call a graph break in compiled code, and let it create its tensors on the CPU."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return _runner()(lambda: function(*args, **kwargs))

    return wrapper


def _runner() -> _Runner:
    if "torch._dynamo" not in sys.modules:
        return _with_cpu_as_default
    disabled: _Runner = sys.modules["torch"].compiler.disable(_with_cpu_as_default)
    return disabled


def _with_cpu_as_default(call: Callable[[], T]) -> T:
    # A default device slows every operation of torch's, so one is set only against another.
    if "torch" not in sys.modules or torch.empty(0).is_cpu:
        return call()
    with torch.device("cpu"):
        return call()
