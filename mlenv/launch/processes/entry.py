"""Where a fresh interpreter begins: `entry.py ROLE FILE ...`, as `starting` runs it."""

import os
import pickle
import sys

if __name__ == "__main__":
    with open(sys.argv[2], "rb") as file:
        # First, since mlenv may be importable only through a path that the program has changed.
        sys.path[:] = pickle.load(file)
        role = pickle.load(file)
    os.remove(sys.argv[2])
    sys.orig_argv[1:] = sys.argv[3:]  # the caller's, to be handed on in turn

    from mlenv.launch.processes import starting

    starting.run(role)
