"""Imports torch once, then forks this host's ranks of each job in turn.

Arguments: the program of a rank, and a JSON file with each job's hosts and variables by rank.
"""

import json
import os
import runpy
import socket
import sys
from pathlib import Path

import torch.distributed  # noqa: F401

program, jobs = sys.argv[1:]
del sys.argv[1:]
for name, ranks in json.loads(Path(jobs).read_text()).items():
    pids = []
    for rank, (host, variables) in enumerate(ranks):
        if host == socket.gethostname():
            pids.append(os.fork())
            if not pids[-1]:
                os.dup2(os.open(f"{name}-{rank}.out", os.O_WRONLY | os.O_CREAT), 1)
                os.environ.update(variables, MLENV_RENDEZVOUS_TIMEOUT="60")
                runpy.run_path(program)
                os._exit(0)
    assert not any([os.waitpid(pid, 0)[1] for pid in pids]), name  # noqa: C419
