"""The variables that torch reads once, on import, and for which `.env` may come too late."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from mlenv.registry.state import Texts

_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
# By module, how the names begin after `TORCH_`. It reads no NCCL_* or GLOO_* on import.
_READ_ON_IMPORT = {
    "torch": "ALLOW_TF32_ BLAS_ LINALG_ ROCM_FA_ CPP_LOG_LEVEL SHOW_CPP_ CUSTOM_TERMINATE VITAL "
    "USE_RTLD_ LOGS TRACE DTRACE ENRICH_ FAKE_TENSOR_DEBUG CUDA_SANITIZER CUDAGRAPH_GC "
    "DEVICE_BACKEND_ PYTHON_NATIVE_ DISTRIBUTED_DEBUG DISTRIBUTED_USE_TORCHCOMMS "
    "DISTRIBUTED_COMPILE_ DISTRIBUTED_PIPELINE_ COMPILE_STROBELIGHT COMPILE_JOB_ID COMPILE_STICKY_ "
    "COMPILE_CACHE_ COMPILE_FORCE_ COMPILE_ON_ONE_ COMPILE_DYNAMIC_ COMPILE_UNBACKED_ "
    "COMPILE_DEBUG",
    "torch._dynamo": "COMPILE_ COMPILER_ DYNAMO_ FAKE_TENSOR_ CACHING_PRECOMPILE STRICT_PRECOMPILE "
    "ONNX_EXPERIMENTAL_",
}

# What an earlier `init()` exported before the import. Like the import, this outlasts `reset()`.
_in_time: dict[str, str] = {}


def has_been_read(variable: str) -> bool:
    starts = " ".join(text for module, text in _READ_ON_IMPORT.items() if module in sys.modules)
    return variable.startswith(tuple(f"TORCH_{start}" for start in starts.split()))


def catch_up(exported: Texts, before: Mapping[str, str]) -> list[str]:
    """Have torch take up what was just exported. Return a warning for each that it cannot."""
    warnings = []
    for variable, (text, source) in exported.items():
        is_known = text in (before.get(variable, ""), _in_time.get(variable))
        if is_known or not variable.startswith("TORCH_"):
            continue
        if not has_been_read(variable):
            _in_time[variable] = text
        elif variable == _DEBUG:
            try:
                sys.modules["torch.distributed"].set_debug_level_from_env()
            except (ValueError, RuntimeError):
                warnings.append(f"{_DEBUG} (from {source}) is ignored. Use OFF, INFO or DETAIL.")
        else:
            warnings.append(
                f"{variable} (from {source}) comes too late, since torch has read it on import. "
                "Set it in the environment that starts the job."
            )
    return warnings
