"""Borrows a process group's store, to tell the ranks where their coordinators listen.

The problem: the store is the program's, which must not notice that it is used.

What does not work: a call that waits for a key would hold up the program, since a client serves one
call at a time. A kept store keeps its port, and its keys, for the program's next group. Torch
prints a stack trace for a call to a store that has closed, and may warn for each new client.

The solution: only calls that return at once, on the group's own client, which is fetched anew for
each. A plain connection to the server shows when that has closed. Only if the program itself is
waiting on its client, perhaps for a rank that hangs, is a second one opened.
"""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from mlenv.core.fields import T
from mlenv.core.threads import Task
from mlenv.job.link import is_open, keep_from_children
from mlenv.runtime import dist

_PREFIX = "mlenv/coordinator"
_TIME_TO_REACH = 4.0
_TIME_FOR_CALL = 1.0  # after which the program must be using the client


class StoreUnavailable(Exception):
    """The store has closed, or is of a kind that cannot be borrowed."""


class Directory:
    """A few keys in the store that `get_store` returns. That is None once the group has ended.

    It holds `lock` during each call of the store.
    """

    def __init__(self, get_store: Callable[[], dist.Store | None], lock: threading.Lock) -> None:
        self._lock = lock
        self._get_store = get_store
        self._own_client: dist.Store | None = None
        self._server: socket.socket | None = None
        self.host = ""  # the server's name; empty for a store in a file
        self.port = 0
        self.servers_address = ""

    def open(self) -> str:
        """Return the address at which other ranks can probably reach this host."""
        try:
            if not self._find_server():
                return socket.gethostbyname(socket.gethostname())  # as gloo does
            server = socket.create_connection((self.host, self.port), _TIME_TO_REACH)
            self._server = keep_from_children(server)
            self.servers_address = server.getpeername()[0]
            return str(server.getsockname()[0])
        except (OSError, UnicodeError) as error:
            raise StoreUnavailable(error) from None

    def _find_server(self) -> bool:
        """Note the host and port. Tell whether there are such, as opposed to a file."""
        store = _without_prefixes(self._store())
        if _kind_of(store) == "TCPStore":
            self.host = store.host
            self.port = store.port
            return True
        if _kind_of(store) == "FileStore":
            return False
        raise StoreUnavailable(f"it is a {_kind_of(store)}")

    def close(self) -> None:
        self._own_client = None
        if self._server is not None:
            self._server.close()

    def post(self, name: str, text: str) -> None:
        self._call(lambda store: store.set(f"{_PREFIX}/{name}", text))

    def look_up(self, name: str) -> bytes | None:
        key = f"{_PREFIX}/{name}"
        return self._call(lambda store: store.get(key) if store.check([key]) else None)

    def _store(self) -> dist.Store:
        store = self._get_store()
        if store is None:
            raise StoreUnavailable("its group has ended")
        return store

    def _call(self, operation: Callable[[dist.Store], T]) -> T:
        with self._lock:
            self._store()  # which raises once the group has ended
            if self._server is not None and not is_open(self._server):
                raise StoreUnavailable("it has closed")
            try:
                return self._call_on_free_client(operation)
            except RuntimeError as error:
                raise StoreUnavailable(str(error)) from None

    def _call_on_free_client(self, operation: Callable[[dist.Store], T]) -> T:
        if self._own_client is not None:
            return operation(self._own_client)
        if self._server is None:  # a file, which nobody locks for long
            return operation(self._store())
        task = Task(lambda: operation(self._store()))
        while not task.done.wait(_TIME_FOR_CALL):
            if hasattr(self._store(), "clone"):  # from torch 2.8; it keeps the group's prefix
                self._own_client = self._store().clone()  # type: ignore[attr-defined]
                return operation(self._own_client)
        return task.result()


def name_of_store(groups_store: dist.Store) -> str:
    """Return a name that is the same for the ranks that share a store, and differs for others."""
    store = _without_prefixes(groups_store)
    if _kind_of(store) == "TCPStore":
        return f"{store.host}:{store.port}"
    if _kind_of(store) == "FileStore":
        return str(store.path)
    return f"process {os.getpid()}"


def _kind_of(store: object) -> str:
    """Go by the name, since a program may have wrapped torch's class in a function."""
    return type(store).__name__


def _without_prefixes(store: Any) -> Any:
    """Return the store that holds the keys."""
    while _kind_of(store) == "PrefixStore":
        store = store.underlying_store
    return store
