"""The variables that are read only once, and when.

A process that has imported torch cannot be forked for ranks that have other values.
"""

from __future__ import annotations

import enum
import functools

ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"  # for `torch.cuda.is_available()`


class _Read(enum.Enum):
    """When a variable is read."""

    AT_START = enum.auto()  # by Python, the C library or a GPU's driver
    BY_TORCH = enum.auto()  # on `import torch`
    BY_COMPILER = enum.auto()  # on `import torch._dynamo`
    PERHAPS_BY_TORCH = enum.auto()  # or by its libraries. Whole families, since C++ reads many
    BY_HUB = enum.auto()  # on the import of `huggingface_hub`
    WHEN_NEEDED = enum.auto()  # as is every variable that the table lacks


# A `*` stands for any rest of the name. Of the patterns that fit, the longest counts.
_TABLE = {
    _Read.AT_START: """
        LANG LANGUAGE LC_* TZ TZDIR TMP TMPDIR TEMP PYTHON* LD_* DYLD_* MALLOC_* GLIBC_*
        CUDA_* HIP_* ROCR_* HSA_* ZE_*
    """,
    # It reads no NCCL_* or GLOO_* on import.
    _Read.BY_TORCH: """
        TORCH_ALLOW_TF32_* TORCH_BLAS_* TORCH_LINALG_* TORCH_ROCM_FA_* TORCH_CUDAGRAPH_GC*
        TORCH_CPP_LOG_LEVEL* TORCH_SHOW_CPP_* TORCH_LOGS* TORCH_TRACE* TORCH_DTRACE* TORCH_VITAL*
        TORCH_CUSTOM_TERMINATE* TORCH_USE_RTLD_* TORCH_ENRICH_* TORCH_FAKE_TENSOR_DEBUG*
        TORCH_CUDA_SANITIZER* TORCH_DEVICE_BACKEND_* TORCH_PYTHON_NATIVE_* TORCH_DISABLE_NATIVE_*
        TORCH_DISTRIBUTED_DEBUG* TORCH_DISTRIBUTED_USE_TORCHCOMMS* TORCH_DISTRIBUTED_COMPILE_*
        TORCH_DISTRIBUTED_PIPELINE_* TORCH_COMPILE_STROBELIGHT* TORCH_COMPILE_JOB_ID*
        TORCH_COMPILE_STICKY_* TORCH_COMPILE_CACHE_* TORCH_COMPILE_FORCE_* TORCH_COMPILE_ON_ONE_*
        TORCH_COMPILE_DYNAMIC_* TORCH_COMPILE_UNBACKED_* TORCH_COMPILE_DEBUG*
        TORCH_COMPILE_STATIC_SOURCES*
    """,
    _Read.BY_COMPILER: """
        TORCH_COMPILE_* TORCH_COMPILER_* TORCH_DYNAMO_* TORCH_FAKE_TENSOR_*
        TORCH_CACHING_PRECOMPILE* TORCH_STRICT_PRECOMPILE* TORCH_ONNX_EXPERIMENTAL_*
    """,
    _Read.PERHAPS_BY_TORCH: """
        TORCH* PYTORCH_* ATEN_* C10_* GLOG_* KINETO_* FX_* TRITON_*
        OMP_* GOMP_* KMP_* MKL_* OPENBLAS_* GOTO_* BLIS_* ONEDNN_* DNNL_*
        NPY_* NUMPY_* SYMPY_* MPMATH_* TQDM_*
    """,
    _Read.BY_HUB: "HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE HF_ENDPOINT",
    # Of those families, what programs often set. scikit-learn sets KMP's for its own runtime.
    _Read.WHEN_NEEDED: f"""
        TORCHELASTIC_* TORCH_NCCL_* TORCH_FR_* TORCH_HOME TORCH_EXTENSIONS_DIR TORCH_CUDA_ARCH_LIST
        TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR KMP_DUPLICATE_LIB_OK KMP_INIT_AT_FORK
        {ASK_WITHOUT_CUDA}
    """,
}


@functools.cache
def _when_read(variable: str) -> _Read:
    fitting = {}
    for moment, patterns in _TABLE.items():
        for pattern in patterns.split():
            if _fits(variable, pattern):
                fitting[pattern] = moment
    if not fitting:
        return _Read.WHEN_NEEDED
    return fitting[max(fitting, key=len)]


def _fits(variable: str, pattern: str) -> bool:
    if pattern.endswith("*"):
        return variable.startswith(pattern.removesuffix("*"))
    return variable == pattern


def is_read_at_start(variable: str) -> bool:
    """Tell whether a process reads `variable` as it starts, or as it loads a GPU's driver."""
    return _when_read(variable) is _Read.AT_START


def is_read_on_import(variable: str) -> bool:
    """Tell whether importing torch or its compiler may read `variable`.

    In doubt it does, since that costs only a slower start.
    """
    return _when_read(variable) in (_Read.BY_TORCH, _Read.BY_COMPILER, _Read.PERHAPS_BY_TORCH)
