"""Each rank makes shared memory and prints through C. Then rank 1 is killed."""

import ctypes
import os
import signal
import time
from multiprocessing.shared_memory import SharedMemory

memory = SharedMemory(create=True, size=1)
print("memory", memory.name)
ctypes.CDLL(None).puts(b"from C")
os.mkdir("ready" + os.environ["RANK"])
while not (os.environ["RANK"] == "1" and os.path.exists("ready0")):
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
