"""Open files, a blocked thread, C's buffer and a failing status."""

import ctypes
import gzip
import os
import sys
import threading

plain = open("plain.txt", "w")  # noqa: SIM115
packed = gzip.open("packed.gz", "wt")  # noqa: SIM115
plain.write("text")
packed.write("text")
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"text", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
threading.Thread(target=os.fdopen(os.pipe()[0], "rb").read, daemon=True).start()
print("unfinished")
sys.exit(7)
