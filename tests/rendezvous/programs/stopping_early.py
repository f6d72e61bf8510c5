"""One rank fails once the other, for which SIGTERM is only a request, is on its way into init()."""

import os
import signal
import sys
import time
from pathlib import Path

from mlenv import env

env.stop_on(signal.SIGTERM)
waiting = Path(f"waiting-{env.get_restart_count()}")
if env.get_rank() == int(os.environ["FAILING"]):
    while not waiting.exists():
        time.sleep(0.05)
    time.sleep(0.5)
    sys.exit(3)
waiting.touch()
env.init()
