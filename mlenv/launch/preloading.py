"""Imports modules before the fork, and notices a variable that comes too late for them."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mlenv.errors import ConfigError
from mlenv.registry.read_on_import import has_been_read

COMPILER = "torch._dynamo"  # optimizers and DDP import it, which takes as long as torch itself
COMPILERS_VARIABLES = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TRITON_")
_OURS = (
    *("torch", "torch.distributed", "encodings.idna"),
    *("mlenv.launch.work", "mlenv.runtime.startup", "mlenv.runtime.creation"),
)
# Read on import by C++, where `_noting_reads` does not see it.
_READ_BY_LIBRARIES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TORCH_CPP_LOG_LEVEL", "TORCH_SHOW_CPP_STACKTRACES", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
)
_DEBUG_LEVEL = "TORCH_DISTRIBUTED_DEBUG"  # likewise, but torch can be told to read it again
_ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"  # for `torch.cuda.is_available()`
_READ_AGAIN = (_ASK_WITHOUT_CUDA, "CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR")
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open once CUDA or ROCm has started

_read: dict[str, tuple[str | None, str]] = {}  # by variable: its text then, and the reader


class Preload(NamedTuple):
    """What is imported beside torch."""

    optional: tuple[str, ...] = ()  # a rank that needs one reports the error
    required: tuple[str, ...] = ()  # the user's
    path: tuple[str, ...] = ()  # where those are found


def load(preload: Preload) -> None:
    optional, required, path = preload
    os.environ[_ASK_WITHOUT_CUDA] = "1"  # each rank gets an environment of its own
    _read.update({name: (os.environ.get(name), "torch") for name in _READ_BY_LIBRARIES})
    with _noting_reads({"torch", "triton", *(name.partition(".")[0] for name in required)}):
        for module in (*_OURS, *optional):
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        sys.path[:] = path or sys.path
        for module in required:
            try:
                importlib.import_module(module)
            except (Exception, SystemExit) as error:
                reason = traceback.format_exception_only(error)[-1].strip()
                raise ConfigError(
                    f"--preload {module} failed: {reason}. Name a module that the script can "
                    "import, or leave the flag out."
                ) from None
    tempfile.tempdir = None  # the compiler has looked it up, and a script may yet set TMPDIR


def has_started_gpu() -> bool:
    """Tell whether an import has done what keeps a forked process from using a GPU."""
    if "torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized():
        return True
    with contextlib.suppress(OSError):
        files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return any(file in _DRIVER_FILES for file in files)
    return False


@contextlib.contextmanager
def _noting_reads(packages: set[str]) -> Iterator[None]:
    kind: Any = type(os.environ)
    read = kind.__getitem__

    def noting(environ: object, name: str) -> Any:
        is_new = environ is os.environ and name not in _READ_AGAIN and name not in _read
        if is_new and (reader := _calling_package()) in packages:
            _read[name] = None, reader
            _read[name] = read(environ, name), reader  # unless it is unset
        return read(environ, name)

    kind.__getitem__ = noting
    try:
        yield
    finally:
        kind.__getitem__ = read


def watch_late_variables(report: Callable[[str, str], object]) -> None:
    """In a rank: call `report(variable, message)` for a value that an import did not get to see."""

    def check(name: str, text: str | None, fix: str) -> None:
        if name in _read and _read[name][0] != text:
            report(
                name,
                f"mlenv: {name} was read by {_read.pop(name)[1]} on import, before the ranks were "
                f"forked, so its new value may have no effect. {fix}, or pass "
                "--start-method spawn.",
            )

    for name in list(_read):
        check(name, os.environ.get(name), "Do not preload that module")
    put = os.putenv

    def putenv(name: str | bytes, text: str | bytes, /) -> None:
        put(name, text)
        if os.fsdecode(name) == _DEBUG_LEVEL:
            with contextlib.suppress(KeyError, RuntimeError, ValueError):  # the value is no level
                sys.modules["torch.distributed"].set_debug_level_from_env()
                return
            _read[_DEBUG_LEVEL] = None, "torch"
        # Torch knows when it reads its own, and `init()` warns of what it takes from `.env`.
        writer = _calling_package()
        if writer != "torch" and not (writer == "mlenv" and has_been_read(os.fsdecode(name))):
            check(os.fsdecode(name), os.fsdecode(text), "Set it before mlenv run")

    if _read:
        vars(os)["putenv"] = putenv  # which `os.environ` calls


def _calling_package() -> str:
    """Return the package whose code is using `os.environ`."""
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    between = (__name__, "os", "collections.abc", "_collections_abc")
    return str(next((name for name in names if name not in between), "")).partition(".")[0]
