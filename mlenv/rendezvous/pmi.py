"""Asks Hydra or Flux for rank 0's host, over PMI-1.

The problem: these launchers tell a rank its number, but not where rank 0 runs.

What does not work: to ask through an MPI library. There may be none, and `MPI_Init` can be called
only once, which the user's program may want to do.

The solution: PMI-1 is a few lines of text on a socket that the launcher provides. Rank 0 puts its
host into the launcher's key-value space, all ranks pass a barrier, and each gets the key.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
from collections.abc import Iterator

from mlenv.core import fields
from mlenv.core.fields import MASTER_ADDR, MASTER_PORT, WORLD_SIZE, AnyField
from mlenv.core.process import borrowed_socket, loaded_library
from mlenv.detection.base import derive_port

_LINE_LIMIT = 4096


def ask(rank: int) -> list[tuple[AnyField, str]]:
    """Return the master and the world size. Every rank must ask, once; failure is an `OSError`."""
    try:
        if os.environ.get("PMI_FD"):
            with _inherited_socket() as connection:
                told = _exchange(connection, rank)
            # Finalizing closes the one connection that a later MPI_Init would need.
            atexit.register(_finalize, os.getpid())
            return [*told, (WORLD_SIZE, os.environ["PMI_SIZE"])]
        host, _, port = os.environ["PMI_PORT"].rpartition(":")
        with socket.create_connection((host, int(port)), timeout=10) as connection:
            connection.settimeout(None)
            _request(connection, f"cmd=initack pmiid={rank}")
            settings: dict[str, str] = {}
            for _ in range(3):  # Hydra follows its reply with the size, the rank and a debug flag
                settings |= _reply(connection)
            told = _exchange(connection, rank)
            _request(connection, "cmd=finalize")
        return [*told, (WORLD_SIZE, settings["size"])]
    except (KeyError, ValueError) as error:
        raise OSError(f"no usable PMI connection: {error!r}") from None


@contextlib.contextmanager
def _inherited_socket() -> Iterator[socket.socket]:
    with borrowed_socket(int(os.environ["PMI_FD"])) as connection:
        if connection.family != socket.AF_UNIX:
            raise OSError("PMI_FD is not the launcher's socket")
        connection.setblocking(True)  # as MPI libraries expect to find it
        yield connection


def _exchange(connection: socket.socket, rank: int) -> list[tuple[AnyField, str]]:
    _request(connection, "cmd=init pmi_version=1 pmi_subversion=1")
    space = _request(connection, "cmd=get_my_kvsname")["kvsname"]
    if rank == 0:
        host = os.environ.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME")  # Hydra's name for this one
        if not host or fields.is_loopback(host):
            host = socket.gethostname()
        _request(connection, f"cmd=put kvsname={space} key=mlenv-master value={host}")
    _request(connection, "cmd=barrier_in")
    master = _request(connection, f"cmd=get kvsname={space} key=mlenv-master")["value"]
    return [(MASTER_ADDR, master), (MASTER_PORT, str(derive_port(space)))]


def _request(connection: socket.socket, line: str) -> dict[str, str]:
    connection.sendall(line.encode() + b"\n")
    return _reply(connection)


def _reply(connection: socket.socket) -> dict[str, str]:
    line = b""
    while not line.endswith(b"\n"):
        byte = connection.recv(1)  # reading ahead would swallow the next reply
        if not byte or len(line) > _LINE_LIMIT:
            raise OSError("the launcher broke off the PMI exchange")
        line += byte
    reply = dict(word.split("=", 1) for word in line.decode().split() if "=" in word)
    if reply.get("rc", "0") != "0":
        raise OSError(f"the launcher answered {line.decode().strip()!r}")
    return reply


def _finalize(pid: int) -> None:
    """End the exchange, unless an MPI library will. Hydra takes an exit without it for a crash."""
    if pid == os.getpid() and not loaded_library("libmpi"):
        with contextlib.suppress(OSError, KeyError), _inherited_socket() as connection:
            connection.settimeout(2)
            _request(connection, "cmd=finalize")
