"""The variables that libraries read once, for which an export from `.env` may come too late."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from mlenv.errors import ConfigError
from mlenv.registry.state import Texts

_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
_THREADS = "OMP_NUM_THREADS"
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_OF_THE_HUB = ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
# By module, how the names begin after `TORCH_`. It reads no NCCL_* or GLOO_* on import.
_READ_ON_IMPORT = {
    "torch": "ALLOW_TF32_ BLAS_ LINALG_ ROCM_FA_ CPP_LOG_LEVEL SHOW_CPP_ CUSTOM_TERMINATE VITAL "
    "USE_RTLD_ LOGS TRACE DTRACE ENRICH_ FAKE_TENSOR_DEBUG CUDA_SANITIZER CUDAGRAPH_GC "
    "DEVICE_BACKEND_ PYTHON_NATIVE_ DISTRIBUTED_DEBUG DISTRIBUTED_USE_TORCHCOMMS "
    "DISTRIBUTED_COMPILE_ DISTRIBUTED_PIPELINE_ COMPILE_STROBELIGHT COMPILE_JOB_ID COMPILE_STICKY_ "
    "COMPILE_CACHE_ COMPILE_FORCE_ COMPILE_ON_ONE_ COMPILE_DYNAMIC_ COMPILE_UNBACKED_ "
    "COMPILE_DEBUG COMPILE_STATIC_SOURCES DISABLE_NATIVE_",
    "torch._dynamo": "COMPILE_ COMPILER_ DYNAMO_ FAKE_TENSOR_ CACHING_PRECOMPILE STRICT_PRECOMPILE "
    "ONNX_EXPERIMENTAL_",
}

# What an earlier `init()` exported before the import. Like the import, this outlasts `reset()`.
_in_time: dict[str, str] = {}


def has_been_read(variable: str) -> bool:
    starts = " ".join(text for module, text in _READ_ON_IMPORT.items() if module in sys.modules)
    return variable.startswith(tuple(f"TORCH_{start}" for start in starts.split()))


def check_in_time(texts: Texts, before: Mapping[str, str]) -> None:
    """Refuse an export without whose effect the job would not be the one that was asked for."""
    torch = sys.modules.get("torch")
    for variable, (text, source) in texts.items():
        if torch is None or text == before.get(variable):
            continue
        if variable == _DEBUG and text.upper() not in ("", "OFF", "INFO", "DETAIL"):
            raise ConfigError(f"{_DEBUG} (from {source}) is no level. Use OFF, INFO or DETAIL.")
        hides_gpus = variable in _VISIBLE_GPUS and text != _in_time.get(variable)
        if hides_gpus and torch.cuda.is_initialized():
            raise ConfigError(
                f"{variable} (from {source}) comes too late, since this process has begun to use "
                "its GPUs. Call init() or load_dotenv() first, or set the variable in the "
                "environment that starts the job."
            )


def catch_up(exported: Texts, before: Mapping[str, str]) -> list[str]:
    """Have torch take up what was just exported. Return a warning for each that comes too late."""
    warnings = []
    for variable, (text, source) in exported.items():
        if text in (before.get(variable, ""), _in_time.get(variable)):
            continue
        reader = _has_missed(variable, text)
        if reader is None:
            _in_time[variable] = text
        elif variable == _DEBUG:
            sys.modules["torch.distributed"].set_debug_level_from_env()
        else:
            warnings.append(
                f"{variable} (from {source}) comes too late, since {reader} has read it on import. "
                f"Call load_dotenv() before importing {reader}, or start the job with `mlenv run`."
            )
    return warnings


def _has_missed(variable: str, text: str) -> str | None:
    """Return the library that has read the variable already, if there is one."""
    if variable in _OF_THE_HUB and "huggingface_hub.constants" in sys.modules:
        return "huggingface_hub"
    if variable == _THREADS and "torch" in sys.modules:
        return None if text == str(sys.modules["torch"].get_num_threads()) else "torch"
    return "torch" if has_been_read(variable) else None
