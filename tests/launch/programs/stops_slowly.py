"""On SIGTERM, rank 0 saves for the given time, and rank 1 evaluates the other argument."""

import os
import signal
import sys
import time
from pathlib import Path


def stop(*_):
    if os.environ["RANK"] == "1":
        eval(sys.argv[2])
    time.sleep(float(sys.argv[1]))
    os.makedirs("saved", exist_ok=True)
    sys.exit()


def die():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


signal.signal(signal.SIGTERM, stop)
Path(f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
print("pid", os.getpid(), file=sys.stderr)
time.sleep(600)
