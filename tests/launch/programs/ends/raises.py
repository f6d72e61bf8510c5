"""Raises, and leaves the traceback to Python."""

raise KeyError("missing")
