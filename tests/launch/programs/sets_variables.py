"""Sets variables as a library would, and reports what torch has made of them.

An argument is `above:NAME=TEXT` or `below:NAME=TEXT`, for the side of `import torch`.
"""

import importlib.util
import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def reach(place):
    with open(f"{place}-{os.environ['RANK']}", "a") as visits:
        visits.write("was here\n")
    for word in sys.argv[1:]:
        if word.startswith(f"{place}:"):
            os.environ.update([word.removeprefix(f"{place}:").split("=")])


def compilers_settings():
    return [torch._inductor.config.max_autotune, torch._dynamo.config.disable]


if "libtorch" in Path("/proc/self/maps").read_text():
    Path("preloaded").touch()
assert importlib.util.find_spec("torch").origin.endswith("__init__.py")
import numpy  # noqa: E402, F401
import typing_extensions  # noqa: E402, F401

assert "torch" not in sys.modules
reach("above")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

torch.manual_seed(0)
reach("below")

torch.optim.AdamW([torch.ones(1, requires_grad=True)])  # which imports the compiler
facts = {
    "threads": torch.get_num_threads(),
    "log level": logging.getLogger("torch._dynamo").level,
    "debug level": dist.get_debug_level().name,
    "compiler": ThreadPoolExecutor().submit(compilers_settings).result(),
    "is compiled": torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")(),
    "loader": type(torch.__spec__.loader).__name__,
}
if importlib.util.find_spec("triton"):
    import triton.language

    facts["triton"] = type(triton.language.zeros).__name__
Path(f"facts-{os.environ['RANK']}").write_text(json.dumps(facts))
