"""Imports modules before the fork, and records what the ranks must know of that."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mlenv.core.log import debug
from mlenv.errors import ConfigError
from mlenv.launch.processes.torch_private import TorchConfig
from mlenv.launch.processes.variable_reads import noting_reads
from mlenv.registry.read_on_import import ASK_WITHOUT_CUDA, is_read_on_import

COMPILER = "torch._dynamo"  # optimizers and DDP import it, which takes as long as torch itself
_WITHOUT_TORCH = (
    "encodings.idna",
    "mlenv.launch.processes.work",
    "mlenv.runtime.startup",
    "mlenv.job.observer",
)
_WITH_TORCH = ("torch", "torch.distributed", "mlenv.rendezvous.joining")
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open once CUDA or ROCm has started


class Preload(NamedTuple):
    """What is imported beside torch."""

    optional: tuple[str, ...] = ()  # a rank that needs one reports the error
    required: tuple[str, ...] = ()  # the user's
    path: tuple[str, ...] = ()  # where those are found


@dataclass
class Imports:
    """What `load()` has done. It is empty in a process that was not forked after that."""

    environ: dict[str, str] = field(default_factory=dict)  # before any import
    changes: dict[str, str | None] = field(default_factory=dict)  # to that; None for a deletion
    read_by_user: set[str] = field(default_factory=set)  # variables, by the user's modules
    users_modules: set[str] = field(default_factory=set)  # with all that they have imported
    our_modules: set[str] = field(default_factory=set)
    compilers_configs: list[TorchConfig] = field(default_factory=list)
    replaced_in_torch: dict[str, object] = field(default_factory=dict)  # by the compiler's import

    def applied_to(self, environ: Mapping[str, str]) -> dict[str, str | None]:
        """Return `environ` as the imports would have left it. A rank's own value stays."""
        changes = {
            name: text
            for name, text in self.changes.items()
            if environ.get(name) == self.environ.get(name)
        }
        return {**environ, **changes}


imports = Imports()


def load(preload: Preload) -> None:
    """Import the user's modules, torch and the optional ones, unless each rank must do that."""
    _import_if_possible(_WITHOUT_TORCH)
    if _has_device_plugin():
        debug("torch is not preloaded, since it has a device plugin")
        return
    imports.environ = dict(os.environ)
    os.environ[ASK_WITHOUT_CUDA] = "1"
    earlier_environ = dict(os.environ)
    earlier_modules = set(sys.modules)

    _import_users(preload)
    imports.users_modules = sys.modules.keys() - earlier_modules
    _import_if_possible(_WITH_TORCH)
    # Not those of the optional modules, which a script may never import.
    imports.changes = {name: os.environ.get(name) for name in changed_variables(earlier_environ)}

    _import_optional(preload.optional)
    imports.our_modules = sys.modules.keys() - earlier_modules - imports.users_modules
    tempfile.tempdir = None  # the compiler has looked it up, and a script may yet set TMPDIR


def _import_optional(modules: Iterable[str]) -> None:
    """Import modules such as the compiler, and record what they add to torch or replace in it."""
    torchs_names = vars(sys.modules["torch"]) if "torch" in sys.modules else {}
    originals = dict(torchs_names)
    earlier_modules = set(sys.modules)
    _import_if_possible(modules)
    imports.replaced_in_torch = {
        name: item for name, item in originals.items() if torchs_names.get(name) is not item
    }
    imports.compilers_configs = TorchConfig.among(sys.modules.keys() - earlier_modules)


def changed_variables(earlier: Mapping[str, str]) -> set[str]:
    """Return the variables that were set, changed or deleted since `os.environ` was `earlier`."""
    return _differences(earlier, dict(os.environ))


def _differences(first: Mapping[str, str], second: Mapping[str, str]) -> set[str]:
    return {name for name in {*first, *second} if first.get(name) != second.get(name)}


def why_not_fork(environs: Iterable[Mapping[str, str]]) -> str:
    """Return what the imports have done that would be wrong for ranks with these variables."""
    if _has_started_gpu():
        return "an import has started the GPU"
    if not imports.our_modules:
        return ""
    for environ in environs:
        for name in sorted(_differences(environ, imports.environ)):
            if name in imports.read_by_user or is_read_on_import(name):
                return f"a preloaded module reads {name} on import"
    return ""


def _has_device_plugin() -> bool:
    """Tell whether torch's import would load one. It may pick its device from `LOCAL_RANK`."""
    from importlib.metadata import entry_points  # which is slow to load, and which torch uses too

    is_enabled = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    return is_enabled and bool(entry_points(group="torch.backends"))


def _has_started_gpu() -> bool:
    if "torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized():
        return True
    with contextlib.suppress(OSError):
        files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return any(file in _DRIVER_FILES for file in files)
    return False


def _import_if_possible(modules: Iterable[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _import_users(preload: Preload) -> None:
    our_path = list(sys.path)
    sys.path[:] = preload.path or our_path
    for module in preload.required:
        try:
            with noting_reads(imports.read_by_user):
                importlib.import_module(module)
        except (Exception, SystemExit) as error:
            reason = traceback.format_exception_only(error)[-1].strip()
            raise ConfigError(
                f"--preload {module} failed: {reason}. Name a module that the script can "
                "import, or leave the flag out."
            ) from None
    sys.path[:] = our_path
