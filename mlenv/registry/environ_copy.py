"""Tells whether `os.environ` has changed. The one use of the private dict behind it.

Comparing that dict takes as long as one `os.environ.get`. Without it, the mapping itself is
compared, which is as right and far slower.
"""

import os


class EnvironCopy:
    def __init__(self) -> None:
        self._environ = os.environ
        self._live = getattr(os.environ, "_data", os.environ)
        self._copy = dict(self._live)

    def is_current(self) -> bool:
        return os.environ is self._environ and self._live == self._copy
