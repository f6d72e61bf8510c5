"""Where the ranks meet: as the variables say, or as an MPI launcher does when asked."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import socket
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass

from mlenv.core import fields
from mlenv.core.fields import (
    INIT_METHOD,
    LOOPBACK,
    MASTER_ADDR,
    MASTER_PORT,
    RANK,
    WORLD_SIZE,
    AnyField,
)
from mlenv.core.process import borrowed_socket, loaded_library
from mlenv.core.values import Value, Values, known
from mlenv.core.waiting import Deadline, Overdue, wait_for
from mlenv.detection.base import derive_port
from mlenv.errors import ConfigError, NotSetError, RendezvousError
from mlenv.registry.resolution import DEFAULT, Resolution, check_ranges

_answers: dict[str, Values] = {}  # by protocol; each can be asked only once


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    url: str
    origin: str  # the variables behind it, with their sources
    port_variable: str

    def __str__(self) -> str:
        return f"{_join(self.host, self.port)} [{self.origin}]"

    @property
    def use_libuv(self) -> bool | None:
        """Which of torch's two servers the URL asks for, if it says."""
        query = dict(urllib.parse.parse_qsl(self.url.partition("?")[2]))
        return query["use_libuv"] == "1" if "use_libuv" in query else None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def find_endpoint(
    resolution: Resolution, values: Values, timeout: float
) -> tuple[Values, Endpoint | None]:
    """Return the completed values and the TCP endpoint, if the init method has one."""
    values = Values(*values, *_ask_launcher(resolution, values, timeout))
    check_ranges(values)
    if values[WORLD_SIZE].get() == 1:
        return values, None
    values = Values(known(INIT_METHOD, "env://", DEFAULT), *values)
    method = values[INIT_METHOD]
    url = method.get()
    if url.startswith("tcp://"):
        address = fields.split_tcp_url(url)
        return values, Endpoint(*address, url, str(method), "the port in INIT_METHOD")
    if not url.startswith("env://"):
        return values, None
    for field in (MASTER_ADDR, MASTER_PORT):
        if field not in values:
            starter = resolution.starter()
            option = starter and field is MASTER_ADDR and starter.launcher.master_option
            raise NotSetError(
                f"The ranks of {values[WORLD_SIZE]} cannot meet: {field.not_set()}"
                + (f" Add `{option}` to the launcher's arguments." if option else "")
            )
    if _is_derived(values[MASTER_ADDR]) and resolution.on_one_node():
        # At a host's name the store would listen on every interface, and it has no authentication.
        values = Values(*values, known(MASTER_ADDR, LOOPBACK, "a job on one node"))
    host, port = values[MASTER_ADDR], values[MASTER_PORT]
    origin = f"MASTER_ADDR from {_origin(host)}, MASTER_PORT from {_origin(port)}"
    url = f"tcp://{_join(host.get(), port.get())}{url.removeprefix('env://')}"
    return values, Endpoint(host.get(), port.get(), url, origin, "MASTER_PORT")


def _is_derived(address: Value[str]) -> bool:
    """Tell whether mlenv has worked out this host name, as from Slurm's node list."""
    return address.source.startswith("derived from ") and not fields.is_loopback(address.get())


def _origin(value: Value[str] | Value[int]) -> str:
    inherited = value.source == value.field.variable
    return "the environment" if inherited else value.source.removeprefix("derived from ")


def _ask_launcher(resolution: Resolution, values: Values, timeout: float) -> Values:
    starter = resolution.starter()
    if starter is None or starter.protocol is None or resolution.is_alone():
        return Values()
    launcher, protocol = starter.launcher, starter.protocol
    wanted: list[AnyField] = [] if WORLD_SIZE in values else [WORLD_SIZE]
    if INIT_METHOD not in values or values[INIT_METHOD].get().startswith("env://"):
        # Slurm's first node is only a guess at where mpirun put rank 0.
        if resolution.supplier(MASTER_ADDR) is None and not resolution.on_one_node():
            wanted.append(MASTER_ADDR)
        if MASTER_PORT not in values:
            wanted.append(MASTER_PORT)
    if not wanted:
        return Values()

    rank = values[RANK].get()

    def ask() -> Values:
        if protocol not in _answers:
            source = f"asking {launcher.name}"
            answers = (_ask_pmi if protocol == "pmi" else _ask_pmix)(rank)
            told = [Value(f, f.variable, text, source) for f, text in answers]
            _answers[protocol] = Values(*told)
        return _answers[protocol]

    awaited = f"rank {rank} is waiting for {launcher.name} to name the master"
    if protocol == "pmi":
        awaited += ", which it does once every rank has called init()"
    try:
        return wait_for(ask, Deadline(timeout), lambda: awaited).only(wanted)
    except Overdue:
        raise RendezvousError(
            f"Gave up after {timeout:g} s: {awaited}. To learn which ranks are absent, add "
            f"`{launcher.master_option}` to the launcher's arguments."
        ) from None
    except OSError as error:
        if not (missing := sorted(field.variable for field in wanted if field not in values)):
            return Values()
        fix = f"Add `{launcher.master_option}` to its arguments"
        raise ConfigError(
            f"{launcher.name} sets no {' or '.join(missing)}, and asking it failed ({error}). "
            f"{'Leave out -pmi-port' if WORLD_SIZE in wanted else fix}."
        ) from None


# Asking for rank 0's host: Hydra and Flux over PMI-1, Open MPI through PMIx

_LINE_LIMIT = 4096


def _ask_pmi(rank: int) -> list[tuple[AnyField, str]]:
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
    with borrowed_socket(int(os.environ["PMI_FD"])) as connection:
        if connection.family != socket.AF_UNIX:
            raise OSError("PMI_FD is not the launcher's socket")
        connection.setblocking(True)  # as MPI libraries expect to find it
        yield connection


def _exchange(connection: socket.socket, rank: int) -> list[tuple[AnyField, str]]:
    _request(connection, "cmd=init pmi_version=1 pmi_subversion=1")
    space = _request(connection, "cmd=get_my_kvsname")["kvsname"]
    if rank == 0:
        host = os.environ.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME")
        host = host if host and not fields.is_loopback(host) else socket.gethostname()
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
    if pid == os.getpid() and not loaded_library("libmpi"):
        with contextlib.suppress(OSError, KeyError), _inherited_socket() as connection:
            connection.settimeout(2)
            _request(connection, "cmd=finalize")


_STRING = 3  # PMIX_STRING


class _Process(ctypes.Structure):  # pmix_proc_t
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):  # pmix_value_t, as far as a string goes
    _fields_ = (("kind", ctypes.c_uint16), ("string", ctypes.c_char_p))


def _ask_pmix(rank: int) -> list[tuple[AnyField, str]]:
    """Return the master. Failure is an `OSError`."""
    if not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
        raise OSError("no PMIX_SERVER_URI is set")
    path = loaded_library("libpmix.so", or_by_ancestor=True)
    library = ctypes.CDLL(path or "libpmix.so.2", ctypes.RTLD_GLOBAL)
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
