"""Ends while a thread that `threading` does not know is busy, and will need the GIL once more."""

import ctypes
import hashlib
import os
import time

from mlenv.launch.processes import system


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def work(_):
    os.mkdir("started")
    hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 150_000)  # without the GIL
    os.mkdir("finished")


def start():
    system._TIME_FOR_THREADS = 60  # on a busy machine the work takes longer than the real limit
    ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, work, None)
    while not os.path.exists("started"):
        time.sleep(0.001)


if __name__ == "__main__":
    start()
