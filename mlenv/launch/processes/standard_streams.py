"""Gives a rank a `sys.stdin`, `sys.stdout` and `sys.stderr` of its own.

The inherited ones were made for other descriptors, and may be a notebook's or pytest's.
"""

from __future__ import annotations

import io
import sys

from mlenv.launch.processes import system

_NAMES = ("stdin", "stdout", "stderr")

_replaced: list[object] = []  # kept, since one may close its descriptor when it goes


def reopen(encoding: str | None) -> None:
    """Open the three streams anew. Output is not buffered, as under `python -u`."""
    for descriptor, name in enumerate(_NAMES):
        original = getattr(sys, f"__{name}__")
        _replaced.extend([original, getattr(sys, name)])
        stream = _open_like(original, descriptor, encoding)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _open_like(original: object, descriptor: int, encoding: str | None) -> io.TextIOWrapper:
    """Return a stream with the settings of `original`, which is None if that was closed."""
    mode = "r" if descriptor == 0 else "w"
    raw = io.FileIO(descriptor, mode, closefd=False)
    raw.name = f"<{_NAMES[descriptor]}>"
    stream = io.TextIOWrapper(
        io.BufferedReader(raw) if mode == "r" else raw,
        encoding or getattr(original, "encoding", None),
        getattr(original, "errors", None),
        newline="\n" if system.IS_POSIX else None,
        write_through=True,
    )
    vars(stream)["mode"] = mode  # as `open()` sets it
    return stream
