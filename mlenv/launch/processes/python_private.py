"""The names of CPython's and torch's that are not public, and that starting a rank needs."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CAN_RUN_EXIT_HANDLERS = hasattr(atexit, "_run_exitfuncs") and hasattr(atexit, "_clear")
# An attribute of `sys`, by which torch 2.16 refuses to be imported a second time.
TORCHS_IMPORT_MARK = "_torch_import_started"


def interpreter_flags() -> list[str]:
    """Return this interpreter's flags, such as `-O`, or none."""
    return list(getattr(subprocess, "_args_from_interpreter_flags", list)())


def join_threads() -> None:
    """As at the interpreter's exit, which also tells the threads of executors to end."""
    with contextlib.suppress(RuntimeError):  # forked from an executor's own thread
        getattr(threading, "_shutdown", bool)()


def run_exit_handlers() -> None:
    if CAN_RUN_EXIT_HANDLERS:
        atexit._run_exitfuncs()


def forget_exit_handlers() -> None:
    if CAN_RUN_EXIT_HANDLERS:
        atexit._clear()
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def forget_finalizers() -> None:
    """Keep those of `weakref.finalize` that exist now from running at the exit."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False


class TorchConfig:
    """A module such as `torch._inductor.config`, whose settings come from variables on import."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._module: Any = sys.modules[name]
        self._on_import = self._module.get_config_copy()

    @classmethod
    def among(cls, names: Iterable[str]) -> list[TorchConfig]:
        kind = getattr(sys.modules.get("torch.utils._config_module"), "ConfigModule", ())
        return [cls(name) for name in sorted(names) if isinstance(sys.modules[name], kind)]

    def read_again(self, variables: Iterable[str]) -> None:
        """Take up the new values of `variables`, in the settings that nobody has assigned since.

        Other modules hold this one, so it must stay. Assigning to it would count for this thread
        only. So it gets the entries of a second copy.
        """
        source = Path(self._module.__file__).read_text(encoding="utf-8")
        if not any(f'"{variable}"' in source for variable in variables):
            return
        fresh, current = self._evaluate(), self._module.get_config_copy()
        for key, value in fresh.get_config_copy().items():
            if value != self._on_import.get(key) == current.get(key):
                for table in vars(fresh).keys() & {"_config", "_default"}:  # the second is 2.4's
                    vars(self._module)[table][key] = vars(fresh)[table][key]

    def _evaluate(self) -> Any:
        spec = importlib.util.spec_from_file_location(f"{self.name}_copy", self._module.__file__)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        finally:
            del sys.modules[spec.name]
        return module
