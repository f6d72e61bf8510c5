"""Milliseconds of a Python's start with the start-up hook, and without.

The hook loads the watch within torch's import, which is too noisy to time. So each Python imports
the standard modules that torch does, and then an empty `torch.distributed`.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from mlenv.launch.processes import startup_hook
from mlenv.launch.processes.folder import new_folder

LISTS_TORCHS = """
import sys, torch
print(*(name for name in sys.modules if name.partition(".")[0] in sys.stdlib_module_names))
"""
RANK = """
import contextlib, sys, time
for name in sys.argv[1:]:
    with contextlib.suppress(ImportError):
        __import__(name)
import torch.distributed
print(time.time())
"""


def milliseconds(modules: list[str], directory: str, variables: dict[str, str]) -> float:
    start = time.time()
    command = (sys.executable, "-c", RANK, *modules)
    output = subprocess.check_output(command, cwd=directory, env=os.environ | variables, timeout=60)
    return 1000 * (float(output) - start)


if __name__ == "__main__":
    modules = subprocess.check_output((sys.executable, "-c", LISTS_TORCHS), text=True).split()
    with new_folder() as folder:
        Path(folder.path, "torch").mkdir()
        for name in ("__init__", "distributed"):
            Path(folder.path, "torch", f"{name}.py").touch()
        both = (startup_hook.for_script(os.environ, folder, 0), {})
        turns = [[milliseconds(modules, folder.path, each) for each in both] for _ in range(21)]
    print(json.dumps([statistics.median(column) for column in zip(*turns, strict=True)]))
