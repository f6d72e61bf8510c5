"""Ends while a thread that `threading` does not know is busy, and will need the GIL once more."""

import ctypes
import hashlib
import os
import time

from mlenv.core import native_threads


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def work(_):
    os.mkdir("started")
    hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 150_000)  # without the GIL
    os.mkdir("finished")


def start():
    native_threads._LONGEST_WAIT = 60  # on a busy machine the work may outlast the real limit
    ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, work, None)
    while not os.path.exists("started"):
        time.sleep(0.001)


if __name__ == "__main__":
    start()
