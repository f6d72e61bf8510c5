"""mlenv's background threads. None is a subclass of `Thread`, whose private names could clash."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Callable


def say(text: str) -> None:
    """Write to the process's stderr, but not through `sys.stderr`: a stuck thread may hold that."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def start_thread(
    name: str, work: Callable[[], object], loss: str, release: Callable[[], object] = bool
) -> threading.Thread:
    """Run `work` in a daemon thread. If it raises, say `loss` and `release` those who wait."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"
            say(f"mlenv: the {name} thread has failed ({cause}), so {loss}. Please report this.")
            release()

    thread = threading.Thread(target=run, name=f"mlenv-{name}", daemon=True)
    thread.start()
    return thread
