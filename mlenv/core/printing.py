"""Printing without the help of the program's streams, which may be stuck or replaced."""

from __future__ import annotations

import contextlib
import os
from typing import IO

from mlenv.core.secrets import mask


def say(text: str) -> None:
    """Write to the process's stderr, but not through `sys.stderr`: a stuck thread may hold that."""
    with contextlib.suppress(OSError):
        os.write(2, f"{mask(text)}\n".encode(errors="replace"))


def flush(*streams: IO[str] | None) -> None:
    """Flush those of `streams` that can be. The program may have put anything in `sys.stdout`."""
    for stream in streams:
        if stream is not None:
            with contextlib.suppress(Exception):
                stream.flush()
