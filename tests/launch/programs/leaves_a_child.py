"""Rank 0 leaves a child running. Rank 1 then exits with the given status."""

import os
import subprocess
import sys
import time
from pathlib import Path

pid = Path("pid" + sys.argv[1])
if os.environ["RANK"] == "0":
    child = subprocess.Popen(["sh", "-c", "while [ ! -e stop ]; do sleep 0.1; done"])
    Path("pid.part").write_text(str(child.pid))
    os.rename("pid.part", pid)
else:
    while not pid.exists():
        time.sleep(0.01)
    time.sleep(0.2)
    sys.exit(int(sys.argv[1]))
