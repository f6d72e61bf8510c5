"""Sets the variables that it is given above its import of torch. It mentions TRITON_CACHE_DIR."""

import os
import sys

has_compiler = "torch._dynamo" in sys.modules
os.environ.update(word.split("=") for word in sys.argv[1:])

import torch.distributed as dist  # noqa: E402

print(has_compiler, dist.get_debug_level().name)
