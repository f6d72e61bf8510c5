"""With `first`, init() comes before the Accelerator."""

import sys

from accelerate import Accelerator
from checker import check, env

if "first" in sys.argv:
    env.init()
accelerator = Accelerator(cpu=True)
check(accelerator.process_index, accelerator.num_processes, accelerator.local_process_index)
