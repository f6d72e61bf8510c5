"""On the named signal, rank 0 takes the given time to save. The others have no handler."""

import os
import signal
import sys
import time


def save(*_):
    for _ in range(5):
        print("saving", flush=True)
        time.sleep(float(sys.argv[2]) / 5)
    os.mkdir("saved")
    sys.exit()


if os.environ["RANK"] == "0":
    signal.signal(getattr(signal, sys.argv[1]), save)
print("pid", os.getpid(), file=sys.stderr)
time.sleep(600)
