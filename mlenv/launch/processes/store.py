"""The store at `MASTER_ADDR:MASTER_PORT`, which `mlenv run` serves as torchrun's agent does.

The launcher has not imported torch, and that would delay every rank. So it only opens the socket,
where clients can queue at once, and a process of its own serves them. That is forked from the
zygote, which has torch already.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlenv.core.fields import LOOPBACK, is_loopback
from mlenv.core.log import debug
from mlenv.core.printing import say
from mlenv.core.threads import start_thread
from mlenv.errors import RendezvousError, SpawnError
from mlenv.launch.processes import starting, system, zygote
from mlenv.launch.processes.layout import Layout
from mlenv.launch.processes.local_job import StartMethod
from mlenv.launch.processes.output import launcher_line
from mlenv.launch.processes.preloading import Preload
from mlenv.rendezvous import network

_TIME_TO_END = 10.0


@dataclass(frozen=True)
class Store:
    """The role of the store's server.

    It serves until its stdin is closed. If it fails, it writes the reason to its stdout.
    """

    host: str  # at which it reaches itself
    port: int
    listener: int  # -1 where a socket cannot be handed down
    waits_for_client: bool  # before it imports torch, which the ranks may never use

    @property
    def descriptors(self) -> tuple[int]:
        return (self.listener,)

    def with_descriptors(self, descriptors: Sequence[int]) -> Store:
        return replace(self, listener=descriptors[0])

    def run(self) -> None:
        system.hold_signals(True)  # the ranks need it while they stop
        start_thread("store", _exit_with_caller, "the store stays open")
        if self.waits_for_client:
            clients = select.poll()
            clients.register(self.listener, select.POLLIN)
            clients.poll()
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a plugin may take a device on import
        try:
            from mlenv.rendezvous import hosting

            descriptor = self.listener if self.listener >= 0 else None
            _server = hosting.serve(self.host, self.port, descriptor)  # serves while it is held
            threading.Event().wait()
        except Exception as error:
            os.write(1, repr(error).encode(errors="replace"))
            os._exit(1)


def _exit_with_caller() -> None:
    os.read(0, 1)
    os._exit(0)


@contextlib.contextmanager
def serving(
    layout: Layout, start_method: StartMethod, environ: dict[str, str], preload: Preload | None
) -> Iterator[None]:
    """Serve a new store during the block. After it, the port is free for the next attempt's."""
    listener = _listen(layout)
    if not system.IS_POSIX:
        listener.close()  # Windows cannot hand it down
    host = _loopback_address(layout) or LOOPBACK
    role = Store(
        host, layout.master_port, listener.fileno(), waits_for_client=start_method == "fork"
    )
    stores_stdin, keep_serving = os.pipe()
    report, stores_stdout = os.pipe()
    # Torch would log each client that has died, which the launcher reports anyway.
    streams = starting.Streams(stores_stdin, stores_stdout, os.open(os.devnull, os.O_WRONLY))
    try:
        clear_up = _start(role, streams, start_method, environ, preload)
    except OSError as error:
        system.close_all((keep_serving, report))
        raise SpawnError(
            f"Cannot start the ranks' store: {error}. Check that TMPDIR has room."
        ) from None
    finally:
        system.close_all(streams)
        listener.close()
    debug("the ranks' store listens on port %d", layout.master_port)

    is_over = threading.Event()
    report_end = functools.partial(_report_early_end, report, is_over)
    reporter = start_thread("store", report_end, "a failure of the store goes unreported")
    try:
        yield
    finally:
        is_over.set()
        os.close(keep_serving)
        clear_up()
        reporter.join(_TIME_TO_END)  # which lasts until the server's process is gone


def _start(
    role: Store,
    streams: starting.Streams,
    start_method: StartMethod,
    environ: dict[str, str],
    preload: Preload | None,
) -> Callable[[], None]:
    """Start the server. Return what clears up after it, even if it has yet to serve."""
    if start_method == "spawn":
        return starting.start_fresh(role, streams, keep=role.descriptors, environ=environ).kill
    request = Path(zygote.request(role, streams, environ, preload))
    return functools.partial(request.unlink, missing_ok=True)


def _report_early_end(report: int, is_over: threading.Event) -> None:
    with open(report, errors="replace") as file:
        reason = file.read() or "its process has died"
    if not is_over.is_set():
        text = f"the ranks' store is gone ({reason}). Ranks that still need it will fail."
        say(launcher_line(text))


def _loopback_address(layout: Layout) -> str | None:
    """Return where to listen if no other machine has a use for the store, which has no password."""
    host = layout.master_addr
    if not is_loopback(host) or host in ("0.0.0.0", "::"):
        return None
    if host.startswith("127."):
        return host
    if len(layout.sizes) > 1:
        return None  # what is "localhost" here has another name on the other nodes
    return "::1" if host in ("::1", "0:0:0:0:0:0:0:1", "ip6-localhost") else LOOPBACK


def _listen(layout: Layout) -> socket.socket:
    try:
        return network.listen(_loopback_address(layout) or "", layout.master_port)
    except OSError as error:
        raise RendezvousError(
            f"Cannot serve the ranks' store at {layout.master_addr}:{layout.master_port}: "
            f"{error.strerror}. Pass another --master-port."
        ) from None
