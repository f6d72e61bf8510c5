"""The limit on open files, which a large job's connections can exceed."""

from __future__ import annotations

import contextlib
import socket
import sys

from mlenv.errors import ConfigError

_FEWEST_OTHERS = 10  # the standard streams, and torch's listeners and event loops
_ROOM_FOR_OTHERS = 512


def make_room(connections: int, world_size: int) -> bool:
    """Raise the soft limit as far as is useful, or say that even the hard one is too low.

    Return whether there is room for one more connection to each rank.
    """
    if sys.platform == "win32":
        return True
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (
        2 * connections + world_size + _ROOM_FOR_OTHERS
    )  # a second group, and the program's own files
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return True
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a cap below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if soft < connections + _FEWEST_OTHERS:
        raise ConfigError(
            f"With {world_size} ranks this process needs over {connections} open files, but "
            f"{socket.gethostname()} allows it {soft} (`ulimit -Hn`). Have the hard limit raised; "
            "under Slurm it is that of slurmd, and of the shell that submits the job."
        )
    return soft >= connections + world_size + _ROOM_FOR_OTHERS // 4
