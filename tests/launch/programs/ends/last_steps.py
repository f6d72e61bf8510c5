"""The order of the last steps, a child that still writes, and an exit handler of C."""

import atexit
import ctypes
import subprocess
import threading
import time


class Last:
    def __del__(self):
        print("destructor", time.__name__, flush=True)


child = subprocess.Popen("gzip >child.gz; sleep 0.3; echo child", shell=True, stdin=subprocess.PIPE)
child.stdin.write(b"line\n" * 1000)
last = Last()
atexit.register(print, "exit handler")
threading.Timer(0.05, print, ["thread"]).start()

# C++ registers the destructor of a static object, such as an `ofstream`, in this way.
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc.__cxa_atexit(libc.system, ctypes.c_void_p(libc.strdup(b"echo text > static.txt")), None)
