import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlenv


def work():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    above = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
    print("pids", os.getpid(), child.pid, os.getppid(), above)
    time.sleep(600)


mlenv.spawn(work, 2, start_method=sys.argv[1])
