"""Asks an MPI launcher for rank 0's host: Hydra and Flux over PMI-1, Open MPI through PMIx."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import socket
from collections.abc import Iterator

from mlenv.core.fields import MASTER_ADDR, MASTER_PORT, WORLD_SIZE, AnyField
from mlenv.core.parsers import is_loopback
from mlenv.launchers.base import derive_port
from mlenv.registry.process import ancestors, loaded_library

_LINE_LIMIT = 4096


def ask_pmi(rank: int) -> list[tuple[AnyField, str]]:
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
            settings = _reply(connection) | _reply(connection) | _reply(connection)
            told = _exchange(connection, rank)
            _request(connection, "cmd=finalize")
        return [*told, (WORLD_SIZE, settings["size"])]
    except (KeyError, ValueError) as error:
        raise OSError(f"no usable PMI connection: {error!r}") from None


@contextlib.contextmanager
def _inherited_socket() -> Iterator[socket.socket]:
    connection = socket.socket(fileno=int(os.environ["PMI_FD"]))
    try:
        if connection.family != socket.AF_UNIX:
            raise OSError("PMI_FD is not the launcher's socket")
        connection.setblocking(True)  # as MPI libraries expect to find it
        yield connection
    finally:
        connection.detach()


def _exchange(connection: socket.socket, rank: int) -> list[tuple[AnyField, str]]:
    _request(connection, "cmd=init pmi_version=1 pmi_subversion=1")
    space = _request(connection, "cmd=get_my_kvsname")["kvsname"]
    if rank == 0:
        host = os.environ.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME")
        host = host if host and not is_loopback(host) else socket.gethostname()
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
    """Hydra takes an exit without this for a crash. An MPI library sends its own."""
    if pid == os.getpid() and not loaded_library("libmpi", "self"):
        with contextlib.suppress(OSError, KeyError), _inherited_socket() as connection:
            connection.settimeout(2)
            _request(connection, "cmd=finalize")


_STRING = 3  # PMIX_STRING


class _Process(ctypes.Structure):  # pmix_proc_t
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):  # pmix_value_t, as far as a string goes
    _fields_ = (("kind", ctypes.c_uint16), ("string", ctypes.c_char_p))


def ask_pmix(rank: int) -> list[tuple[AnyField, str]]:
    """Return the master. Failure is an `OSError`."""
    if not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
        raise OSError("no PMIX_SERVER_URI is set")
    paths = (loaded_library("libpmix.so", pid) for pid in ("self", *ancestors()))
    library = ctypes.CDLL(next(filter(None, paths), "libpmix.so.2"), ctypes.RTLD_GLOBAL)
    nothing = (None, ctypes.c_size_t(0))
    process = _Process()
    if status := library.PMIx_Init(ctypes.byref(process), *nothing):
        raise OSError(f"PMIx_Init returned {status}")
    # Only at exit: a later MPI_Init shares this connection, and cannot open a second one.
    pid = os.getpid()
    atexit.register(lambda: pid == os.getpid() and library.PMIx_Finalize(*nothing))

    process.rank = 0
    value = ctypes.POINTER(_Value)()
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", *nothing, ctypes.byref(value))
    if status or not value or value.contents.kind != _STRING:
        raise OSError(f"PMIx_Get returned {status}")
    return [(MASTER_ADDR, value.contents.string.decode())]
