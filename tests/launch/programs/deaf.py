import os
import signal
import time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored\n"))
print("pid", os.getpid())
time.sleep(600)
