"""Ends in `sys.exit(main())` while a thread has yet to pickle one of its objects."""

import pickle
import sys
import threading
from pathlib import Path


class State: ...


def save():
    threading.main_thread().join()
    Path("checkpoint").write_bytes(pickle.dumps(State()))


def main():
    print(__name__, __spec__.name, __package__, __file__, sys.argv, sys.path[0])
    threading.Thread(target=save).start()
    return 0


sys.exit(main())
