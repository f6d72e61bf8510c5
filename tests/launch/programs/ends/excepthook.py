"""Raises, with a `sys.excepthook` that evaluates the argument."""

import os
import sys

sys.excepthook = lambda *_: eval(sys.argv[1], {"os": os, "sys": sys})
raise KeyError("missing")
