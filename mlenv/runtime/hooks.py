"""Lets a part that is loaded only on use follow `init()`, `shutdown()` and `reset()`.

The part adds its function when it is imported. So a process that never uses it never loads it.
"""

from __future__ import annotations

from collections.abc import Callable


class Hook:
    def __init__(self) -> None:
        self._functions: list[Callable[[], object]] = []

    def add(self, function: Callable[[], object]) -> None:
        self._functions.append(function)

    def run(self) -> None:
        for function in self._functions:
            function()


before_init = Hook()  # of a new session
before_private_group = Hook()  # which `init()` adopts or makes alone, and so meets nobody for
on_shutdown = Hook()
on_reset = Hook()
