"""The store at `MASTER_ADDR:MASTER_PORT`, which `mlenv run` serves as torchrun's agent does.

The launcher has not imported torch, and that would delay every rank. So it only opens the socket,
where clients can queue at once, and a `store_server` imports torch while the ranks do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mlenv.core.fields import LOOPBACK, is_loopback
from mlenv.core.log import debug
from mlenv.core.threads import start_thread
from mlenv.errors import RendezvousError, SpawnError
from mlenv.launch.processes import starting, system, zygote
from mlenv.launch.processes.layout import Layout
from mlenv.launch.processes.local_job import LocalJob
from mlenv.launch.processes.store_server import StoreServer
from mlenv.rendezvous import network

USES_AGENTS_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def is_wanted(environ: Mapping[str, str]) -> bool:
    """Tell whether to serve one. After either of torchrun's ways out, rank 0 does."""
    if environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1":
        return False
    return environ.get(USES_AGENTS_STORE, "").strip().lower() not in ("false", "0")


@contextlib.contextmanager
def serving(layout: Layout, job: LocalJob, say: Callable[[str], None]) -> Iterator[None]:
    """Serve a new store during the block. After it, the port is free for the next attempt's."""
    listener = _listen(layout)
    if not system.IS_POSIX:
        listener.close()  # Windows cannot hand it down
    host = _loopback_address(layout) or LOOPBACK
    # Under `fork`, later attempts' ranks would otherwise begin with torch imported.
    role = StoreServer(
        host, layout.master_port, listener.fileno(), shares_import=job.start_method != "fork"
    )
    stores_stdin, keep_serving = os.pipe()
    report, stores_stdout = os.pipe()
    # Torch would log each client that has died, which the launcher reports anyway.
    streams = starting.Streams(stores_stdin, stores_stdout, os.open(os.devnull, os.O_WRONLY))
    try:
        clear_up = _start(role, streams, job)
    except OSError as error:
        system.close_all((keep_serving, report))
        listener.close()
        raise SpawnError(
            f"Cannot start the ranks' store: {error}. Check that TMPDIR has room."
        ) from None
    finally:
        system.close_all(streams)
    debug("the ranks' store listens on port %d", layout.master_port)

    is_over = threading.Event()
    report_end = functools.partial(_report_early_end, report, is_over, say)
    start_thread("store", report_end, "a failure of the store goes unreported")
    try:
        yield
    finally:
        is_over.set()
        os.close(keep_serving)
        clear_up()
        with listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # also the copy of a server that has yet to start


def _start(role: StoreServer, streams: starting.Streams, job: LocalJob) -> Callable[[], None]:
    """Start the server. Return what clears up after it, even if it has yet to serve."""
    if not job.has_zygote:
        return starting.start_fresh(role, streams, keep=role.descriptors, environ=job.environ).kill
    request = Path(zygote.request(role, streams, job.environ, job.preload))
    return functools.partial(request.unlink, missing_ok=True)


def _report_early_end(report: int, is_over: threading.Event, say: Callable[[str], None]) -> None:
    with open(report, errors="replace") as file:
        reason = file.read() or "its process has died"
    if not is_over.is_set():
        say(f"the ranks' store is gone ({reason}). Ranks that still need it will fail.")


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
