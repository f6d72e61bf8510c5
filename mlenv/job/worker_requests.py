"""Carries a request to stop from a DataLoader's worker to its rank, by a file.

A worker that was not forked shares no object with its rank. But by every start method it knows the
rank's pid and the secret key of `multiprocessing`, which give the file a name that none can guess.
"""

from __future__ import annotations

import functools
import hashlib
import multiprocessing
import os
import tempfile


def send(reason: str) -> bool:
    """Leave a request for the process that started this one. Tell whether there is one."""
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid is None:
        return False
    path = _path_for(parent.pid)
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as unfinished:
        unfinished.write(reason.encode(errors="replace"))
    os.replace(unfinished.name, path)
    return True


def receive() -> str | None:
    """Return the reason that a worker has left, once."""
    try:
        path = _path_for(os.getpid())
        with open(path, encoding="utf-8") as file:
            reason = file.read()
        os.unlink(path)
    except OSError:
        return None
    return reason


@functools.cache
def _path_for(rank_pid: int) -> str:
    key = multiprocessing.current_process().authkey
    name = hashlib.sha256(b"%d %s" % (rank_pid, key)).hexdigest()
    # Not TMPDIR if it can be helped. A script may set that after its rank has read it.
    directory = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return os.path.join(directory, f"mlenv-stop-{name}")
