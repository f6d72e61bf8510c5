"""`mlenv run` on several nodes: the one process of each meets the others, to number the ranks."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from mlenv.core.fields import INIT_METHOD, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT
from mlenv.core.parsers import LOOPBACK
from mlenv.errors import ConfigError, RendezvousError, warn
from mlenv.launch.environment import World, new_run_id
from mlenv.launchers.base import Source
from mlenv.registry.current import current
from mlenv.registry.setters import scoped

_DEFAULT_PORT = 29500  # torchrun's
_TIME_IN_SILENCE = 30.0


class Place(NamedTuple):
    """This node among several. Where a number is None, `init()` takes the launcher's."""

    node_rank: int | None
    num_nodes: int | None
    launcher: Source | None
    reading: str  # tells the user where the numbers came from


class Meeting(NamedTuple):
    place: Place | None  # None if there is one node
    host: str | None
    port: int | None
    run_id: str | None = None
    timeout: float | None = None


@contextlib.contextmanager
def world_of(meeting: Meeting, count: int, environ: dict[str, str]) -> Iterator[World]:
    """Settle the world, and keep its port from other programs. `environ` may gain an interface."""
    if meeting.place is None:
        with _reserve_port(_preferred_port() if meeting.port is None else meeting.port) as port:
            yield World([count], 0, meeting.host or LOOPBACK, port, meeting.run_id or new_run_id())
    else:
        with _reserve_port(0) as port:
            with _explaining(meeting.place.reading):
                world = _meet(meeting, meeting.place, count, port, environ)
            yield world


def _preferred_port() -> int:
    resolution = current().resolution
    return (resolution.supplier(MASTER_PORT) and resolution.get(MASTER_PORT)) or 0


@contextlib.contextmanager
def _reserve_port(preferred: int) -> Iterator[int]:
    """Bind without listening: torch's store may still bind there, but nobody is given the port."""
    with socket.socket() as holder, contextlib.ExitStack() as stack:
        try:
            if preferred and sys.platform == "linux":
                # The option passes over a last job's connections in TIME_WAIT, but also over
                # another `mlenv run`'s reservation. This name tells of that.
                stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0mlenv-port-{preferred}")
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", preferred))
        except OSError:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            holder.bind(("", 0))
            instead = holder.getsockname()[1]
            warn(f"MASTER_PORT={preferred} is not free, so the ranks meet at {instead}.")
        port = holder.getsockname()[1]
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform != "linux":
            holder.close()  # elsewhere the second bind would fail
        yield port


@contextlib.contextmanager
def _explaining(reading: str) -> Iterator[None]:
    """The roll call speaks of ranks, which here are nodes."""
    timer = threading.Timer(_TIME_IN_SILENCE, print, [f"mlenv: {reading}"], {"file": sys.stderr})
    timer.start()
    try:
        yield
    except RendezvousError as error:
        raise RendezvousError(f"{error}\n{reading}", check=error.check) from None
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def _as_a_rank(meeting: Meeting, place: Place) -> Iterator[None]:
    """As an assignment, a node's number is not held to the platform's promise of more ranks."""
    with scoped(
        rank=place.node_rank,
        world_size=place.num_nodes,
        master_addr=meeting.host,
        master_port=meeting.port,
        init_method="env://" if meeting.host else None,
    ):
        resolution = current().resolution
        can_ask = place.launcher and place.launcher.protocol
        # A launcher that has not started these nodes would derive another endpoint on each.
        find = resolution.value if place.launcher else resolution.supplier
        if not (can_ask or find(MASTER_ADDR) or find(INIT_METHOD)):
            raise ConfigError(
                "the nodes cannot meet: MASTER_ADDR is not set. Pass --master-addr with the "
                "address of node 0."
            )
        with scoped(master_port=None if can_ask or find(MASTER_PORT) else _DEFAULT_PORT):
            yield


def _meet(meeting: Meeting, place: Place, count: int, port: int, environ: dict[str, str]) -> World:
    from mlenv.runtime.gathering import gather_rows
    from mlenv.runtime.options import rendezvous_seconds
    from mlenv.runtime.startup import init

    outer = place.launcher
    sharing = outer.values.get(LOCAL_WORLD_SIZE) if outer and place.node_rank is None else None
    if sharing and sharing.get() > 1:
        warn(
            f"{sharing} says that this node runs mlenv run {sharing.get()} times, and each counts "
            "as a node. Start it once on each node, as with srun --ntasks-per-node=1."
        )
    environment, seconds = current().inputs.inherited, meeting.timeout or rendezvous_seconds()
    with (
        _as_a_rank(meeting, place),
        init("gloo", timeout=seconds, rendezvous_timeout=seconds) as context,
    ):
        master = context.master_addr if str(context.init_method).startswith("env://") else None
        serves = outer.launcher.serves_store(environment, master) if outer and master else None
        name = socket.gethostname() if master is None or serves is False else ""
        row = [count, name, port, new_run_id(), (meeting.run_id or "")[:64]]
        entries = gather_rows(row, context.device)
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            environ["GLOO_SOCKET_IFNAME"] = interface
    if len(names := sorted({entry[4] for entry in entries})) > 1:
        raise ConfigError(
            f"the nodes that met differ in --rdzv-id: {', '.join(map(repr, names))}. Give them "
            "the same or, if these are two jobs, each its own port."
        )
    _, first_name, first_port, run_id, _ = entries[0]
    counts = [entry[0] for entry in entries]
    host = first_name or master or ""
    return World(counts, context.rank, host, first_port, meeting.run_id or run_id)
