"""Torch's private names that hiding its preloaded modules needs. See `hidden_modules`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# An attribute of `sys`, by which torch 2.16 refuses to be imported a second time.
IMPORT_MARK = "_torch_import_started"
_SETTINGS_TABLES = {"_config", "_default"}  # of a config module; the second is 2.4's


class TorchConfig:
    """A module such as `torch._inductor.config`, whose settings come from variables on import."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._module: Any = sys.modules[name]
        self._on_import = self._module.get_config_copy()

    @classmethod
    def among(cls, names: Iterable[str]) -> list[TorchConfig]:
        """Return those of the named modules that are such ones."""
        base = sys.modules.get("torch.utils._config_module")
        if base is None:
            return []
        configs = [name for name in names if isinstance(sys.modules[name], base.ConfigModule)]
        return [cls(name) for name in sorted(configs)]

    def read_again(self, variables: Iterable[str]) -> None:
        """Take up the new values of `variables`, in the settings that nobody has assigned since.

        Other modules hold this one, so it must stay. Assigning to it would count for this thread
        only. So it gets the entries of a second copy.
        """
        source = Path(self._module.__file__).read_text(encoding="utf-8")
        if not any(f'"{variable}"' in source for variable in variables):
            return
        copy = self._evaluate_copy()
        current = self._module.get_config_copy()
        for key, value in copy.get_config_copy().items():
            on_import = self._on_import.get(key)
            if value != on_import and current.get(key) == on_import:
                for table in vars(copy).keys() & _SETTINGS_TABLES:
                    vars(self._module)[table][key] = vars(copy)[table][key]

    def _evaluate_copy(self) -> Any:
        spec = importlib.util.spec_from_file_location(f"{self.name}_copy", self._module.__file__)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module  # where its last line looks it up
        try:
            spec.loader.exec_module(module)
        finally:
            del sys.modules[spec.name]
        return module
