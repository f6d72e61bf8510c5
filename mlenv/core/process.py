"""Facts about this process that `os.environ` does not hold."""

from __future__ import annotations

import os

from mlenv.core.values import Environment


def environment() -> Environment:
    """Return a copy of `os.environ`, with the facts that launchers go by."""
    # Not `dict(os.environ)`, which fails if another thread deletes a variable meanwhile.
    texts = {name: text for name in list(os.environ) if (text := os.environ.get(name)) is not None}
    hostname = os.uname().nodename if hasattr(os, "uname") else None
    return Environment(texts, hostname=hostname, peer_pid=_peer_pid)


def startup_environment() -> Environment:
    """Return the variables that the process started with; none where the system cannot tell."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        entries = []
    return Environment(dict(entry.split("=", 1) for entry in entries if "=" in entry))


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def _peer_pid(descriptor: str) -> int | None:
    """Return the id of the process at the other end of an inherited Unix socket."""
    import socket
    import struct

    try:
        connection = socket.socket(fileno=int(descriptor))
    except (OSError, ValueError, OverflowError):
        return None
    try:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("3i", credentials)[0])
    except (OSError, AttributeError):
        return None
    finally:
        connection.setblocking(True)  # a default socket timeout would have changed this
        connection.detach()


def ancestors() -> list[str]:
    """Return the ids of this process's parent, its parent, and so on."""
    pids = ["self"]
    while pids[-1] != "0" and len(pids) < 16:
        try:
            with open(f"/proc/{pids[-1]}/stat", errors="replace") as file:
                pids.append(file.read().rpartition(")")[2].split()[1])
        except OSError:
            break
    return pids[1:]


def loaded_library(prefix: str, pid: str) -> str | None:
    """Return the path of a shared library that process `pid` has loaded, by its name's start."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as file:
            paths = [line.rstrip("\n").split(maxsplit=5)[-1] for line in file]
    except OSError:
        return None
    return next((path for path in paths if os.path.basename(path).startswith(prefix)), None)


def machine_id() -> str:
    """Tell apart machines that share a host name, as cloned images do."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""
