"""What the zygote imports before it forks ranks, and when that makes a fork wrong.

The rule for a script is that these imports are its first lines.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mlenv.detection.torchrun import Torchrun
from mlenv.errors import ConfigError
from mlenv.launch.processes import system
from mlenv.registry.torch_bridge import has_started_gpu

COMPILER = "torch._dynamo"  # optimizers and DDP import it, which takes as long as torch itself
_TORCH_AND_OURS = (
    "torch",
    "torch.distributed",
    "encodings.idna",
    "mlenv.runtime.startup",
    "mlenv.rendezvous.joining",
)
# How the variables begin that Python, the system or torch's libraries may read only once.
_READ_ONCE = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "TMP", "MLENV_DEBUG"),
    *("TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "PYTORCH_", "ATEN_", "KINETO_", "TRITON_"),
    *("CUDA_", "HIP_", "ROCR_", "HSA_", "ZE_"),
    *("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "ONEDNN_", "DNNL_", "NPY_", "TQDM_"),
)
_ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"  # for `torch.cuda.is_available()`
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_UNKNOWN = "unknown until the fork"


class Preload(NamedTuple):
    """What is imported beside torch."""

    optional: tuple[str, ...] = ()  # a rank that needs one reports the error
    required: tuple[str, ...] = ()  # the user's
    # The script's `sys.path` and `sys.argv`, if it is for a script.
    path: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()


@dataclass
class Imports:
    """What `load()` has done. It is empty in a process that was not forked after that."""

    environ: dict[str, str] = field(default_factory=dict)  # before any import
    changes: dict[str, str | None] = field(default_factory=dict)  # to that; None for a deletion
    path: list[str] = field(default_factory=list)  # a script's `sys.path`, as they have left it
    hindrance: str = ""  # why no rank may be forked

    def applied_to(self, environ: Mapping[str, str]) -> dict[str, str | None]:
        """Return `environ` as the imports would have left it. A rank's own value stays."""
        changes = {
            name: text
            for name, text in self.changes.items()
            if environ.get(name) == self.environ.get(name)
        }
        return {**environ, **changes}

    def why_not_fork(self, environs: Iterable[Mapping[str, str]]) -> str:
        """Return what would be wrong in forked ranks with these variables, if anything."""
        if self.hindrance or not self.environ:
            return self.hindrance
        for environ in environs:
            for name in _differences(read_once(environ), read_once(self.environ)):
                return f"torch may read {name} on import, and the ranks have values of their own"
        return ""


imports = Imports()


def read_once(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a fork may be unable to change. In doubt, it is."""
    return {name: text for name, text in environ.items() if name.startswith(_READ_ONCE)}


def load(preload: Preload) -> None:
    """Import the user's modules, torch and the optional ones, unless each rank must do that.

    Raises:
        ConfigError: One of the user's modules cannot be imported.
    """
    if _has_device_plugin():
        imports.hindrance = "torch has a device plugin"
        return
    imports.environ = dict(os.environ)
    sys.path[:] = preload.path or sys.path
    sys.argv[:] = preload.argv or sys.argv
    with _set_meanwhile({_ASK_WITHOUT_CUDA: "1"}):
        # A module that keeps its rank on import then fails, and does not take itself for rank 0.
        with _set_meanwhile(dict.fromkeys(Torchrun.table.values(), _UNKNOWN)):
            hindrance = _import_users(preload.required)
        _import_if_possible((*_TORCH_AND_OURS, *preload.optional))
    changed = _differences(imports.environ, os.environ)
    imports.changes = {name: os.environ.get(name) for name in changed}
    imports.path = list(sys.path) if preload.path else []
    imports.hindrance = hindrance or _what_has_started()


def load_for_store() -> None:
    """Import what serves the store. A device plugin stays out, since it may take a device."""
    with _set_meanwhile({_AUTOLOAD: "0"}):
        _import_if_possible(["mlenv.rendezvous.hosting"])


@contextlib.contextmanager
def _set_meanwhile(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def _differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def _import_users(modules: Iterable[str]) -> str:
    """Import the user's modules. Return why each rank must do that itself, if it must."""
    for module in modules:
        directory = os.getcwd()
        before = _set_anew_in_ranks()
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            reason = traceback.format_exception_only(error)[-1].strip()
            if _UNKNOWN in reason:
                return f"{module} reads a variable such as RANK on import"
            raise ConfigError(
                f"--preload {module} failed: {reason}. Name a module that the script can "
                "import, or leave the flag out."
            ) from None
        else:
            for name in _differences(before, _set_anew_in_ranks()):
                return f"{module} changes {name} on import"
        finally:
            os.chdir(directory)  # ranks that are not forked start from here
    return ""


def _set_anew_in_ranks() -> dict[str, object]:
    """Return the state that a forked rank does not take over, by its names in a message."""
    return {
        "the working directory": os.getcwd(),
        "sys.argv": list(sys.argv),
        "a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "a signal handler": [signal.getsignal(number) for number in system.HELD],
    }


def _import_if_possible(modules: Iterable[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _has_device_plugin() -> bool:
    """Tell whether torch's import would load one. It may pick its device from `LOCAL_RANK`."""
    from importlib.metadata import entry_points  # which is slow to load, and which torch uses too

    is_enabled = os.environ.get(_AUTOLOAD, "1") == "1"
    return is_enabled and bool(entry_points(group="torch.backends"))


def _what_has_started() -> str:
    """Return what the imports have started that a fork would not take along."""
    if has_started_gpu():
        return "an import has started the GPU"
    if threading.active_count() > 1:
        return "an import has started a thread"
    return ""
