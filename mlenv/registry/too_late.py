"""Refusing to export a variable that torch has already read, and will not read again."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from mlenv.errors import ConfigError
from mlenv.registry.job_keys import VISIBLE_GPUS
from mlenv.registry.torch_bridge import has_started_gpu
from mlenv.registry.writes import Writes

_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
_LOG_LEVEL = "TORCH_CPP_LOG_LEVEL"
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# How the names begin that are read on a module's import. But for the first three, all are off
# by default.
_READ_ON_IMPORT = {
    "torch": (
        *_THREADS,
        _LOG_LEVEL,
        "TORCH_LOGS",
        "TORCH_TRACE",
        "TORCH_SHOW_CPP_",
        "TORCH_ALLOW_TF32_",
        "TORCH_BLAS_",
        "TORCH_LINALG_",
    ),
    "torch._dynamo": ("TORCH_COMPILE_DISABLE", "TORCH_COMPILE_DEBUG"),
}

# What was exported in time. Like the import, this outlasts `shutdown()` and `reset()`.
_in_time: dict[str, str] = {}


def check_in_time(new: Writes, environ: Mapping[str, str]) -> None:
    """Raise for a write to `environ` that would have no effect, unless it has that already."""
    for variable, write in new.items():
        text = write.text
        if "torch" not in sys.modules or text in (environ.get(variable), _in_time.get(variable)):
            continue
        if variable == _DEBUG and text.upper() not in ("", "OFF", "INFO", "DETAIL"):
            problem = "is no level. Use OFF, INFO or DETAIL"
        elif _is_too_late_for_gpus(variable, text, environ.get(variable)):
            problem = (
                "comes too late, since this process has begun to use its GPUs. Call init() or "
                "load_dotenv() first, or start the job with `mlenv run`"
            )
        elif (module := _reader_of(variable)) and not _is_in_effect(variable, text, environ):
            problem = (
                f"comes too late, since {module} has read it on import. Call load_dotenv() above "
                f"the first import of {module}, or start the job with `mlenv run`"
            )
        else:
            continue
        raise ConfigError(f"{variable} (from {write.source}) {problem}.")


def note_exported(new: Writes) -> None:
    """Remember writes that have passed the check, and have torch take up what it still can."""
    _in_time.update({variable: write.text for variable, write in new.items()})
    if _DEBUG in new and new[_DEBUG].text and "torch.distributed" in sys.modules:
        sys.modules["torch.distributed"].set_debug_level_from_env()


def _reader_of(variable: str) -> str | None:
    """Return the module that has read the variable already, if there is one."""
    for module, prefixes in _READ_ON_IMPORT.items():
        if module in sys.modules and variable.startswith(prefixes):
            return module
    return None


def _is_in_effect(variable: str, text: str, environ: Mapping[str, str]) -> bool:
    """Tell whether torch does what `text` asks for, although it has not seen it."""
    if variable in _THREADS:
        return text in ("", str(sys.modules["torch"].get_num_threads()))
    defaults = ("", "WARNING", "1") if variable == _LOG_LEVEL else ("", "0")
    has_seen = _in_time.get(variable, environ.get(variable, ""))
    return text.upper() in defaults and has_seen.upper() in defaults


def _is_too_late_for_gpus(variable: str, wanted: str, present: str | None) -> bool:
    """Tell whether the process has settled on other GPUs, or another allocator, than `wanted`."""
    cuda = sys.modules["torch"].cuda
    if variable in _ALLOCATOR:
        return bool(wanted and cuda.is_initialized())
    if variable not in VISIBLE_GPUS or not has_started_gpu():
        return False
    in_use = present or ",".join(map(str, range(cuda.device_count())))
    return wanted.replace(" ", "") != in_use.replace(" ", "")
