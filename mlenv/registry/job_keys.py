"""Which keys of `.env` are the job's. Only these are exported from a file that was merely found."""

from mlenv.core.fields import STANDARD_VARIABLES

VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_PREFIXES = (
    "MLENV_",
    # Torch and its compiler
    "TORCH_",
    "PYTORCH_",
    "TORCHDYNAMO_",
    "TORCHINDUCTOR_",
    "TRITON_",
    # Communication
    "GLOO_",
    "NCCL_",
    "FI_",
    "UCX_",
    # GPUs
    "CUDA_",
    "CUBLAS_",
    "CUDNN_",
    "HIP_",
    "HSA_",
    "ROCR_",
    "ZE_",
    # Threads
    "OMP_",
    "KMP_",
    "MKL_",
)


def is_job_key(key: str) -> bool:
    return key in STANDARD_VARIABLES or key.startswith(_PREFIXES)
