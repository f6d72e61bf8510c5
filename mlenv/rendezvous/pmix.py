"""Asks Open MPI for rank 0's host, through PMIx.

The problem and what does not work are as in `pmi.py`, but PMIx has no protocol of plain text.

The solution: call three documented functions of the launcher's own PMIx library, through `ctypes`.
The launcher knows each rank's host, so no rank waits for another.
"""

from __future__ import annotations

import atexit
import ctypes
import os

from mlenv.core.fields import MASTER_ADDR, AnyField
from mlenv.core.process import loaded_library

_STRING = 3  # PMIX_STRING
_NO_INFO = (None, ctypes.c_size_t(0))  # an empty array of pmix_info_t, and its length


class _Process(ctypes.Structure):  # pmix_proc_t
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):  # pmix_value_t, as far as a string goes
    _fields_ = (("kind", ctypes.c_uint16), ("string", ctypes.c_char_p))


def ask() -> list[tuple[AnyField, str]]:
    """Return the master. Failure is an `OSError`."""
    if not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
        raise OSError("no PMIX_SERVER_URI is set")
    path = loaded_library("libpmix.so", or_by_ancestor=True)
    library = ctypes.CDLL(path or "libpmix.so.2", ctypes.RTLD_GLOBAL)
    process = _Process()
    if status := library.PMIx_Init(ctypes.byref(process), *_NO_INFO):
        raise OSError(f"PMIx_Init returned {status}")
    # Only at exit: a later MPI_Init shares this connection, and cannot open a second one.
    atexit.register(_finalize, library, os.getpid())

    process.rank = 0
    value = ctypes.POINTER(_Value)()
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", *_NO_INFO, ctypes.byref(value))
    if status or not value or value.contents.kind != _STRING:
        raise OSError(f"PMIx_Get returned {status}")
    return [(MASTER_ADDR, value.contents.string.decode())]


def _finalize(library: ctypes.CDLL, pid: int) -> None:
    if pid == os.getpid():  # and not in a forked child
        library.PMIx_Finalize(*_NO_INFO)
