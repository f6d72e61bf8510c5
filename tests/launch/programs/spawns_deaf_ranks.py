import signal
import subprocess
import sys
import time

import mlenv


def work():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    print("ready")
    time.sleep(600)


mlenv.spawn(work, 2, start_method=sys.argv[1])
