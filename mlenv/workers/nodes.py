"""`mlenv run` on several nodes: the one process of each meets the others, to number the ranks."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

from mlenv.errors import ConfigError, warn
from mlenv.fields import LOCAL_WORLD_SIZE, MASTER_PORT, WORLD, WORLD_SIZE
from mlenv.launchers.base import Source
from mlenv.parsers import LOOPBACK
from mlenv.registry.checks import check_launcher
from mlenv.registry.current import current
from mlenv.registry.setters import scoped
from mlenv.workers.environment import World, new_run_id


def outer_launcher() -> Source | None:
    """Return the launcher that started this process; `.env` cannot stand in for one."""
    now = current()
    now.warn(*WORLD)
    launchers, environ = now.resolution.launchers, now.inputs.inherited
    if outer := next((source for source in launchers if source.defines_world), None):
        return outer
    check_launcher(now.resolution)
    if environ.text("NODE_RANK") and environ.text("WORLD_SIZE") not in (None, "1"):
        raise ConfigError(
            f"NODE_RANK={environ.text('NODE_RANK')} (from the environment) does not tell mlenv "
            "run how many nodes there are. Set RANK to the node's number and WORLD_SIZE to the "
            "number of nodes."
        )
    for source in launchers:
        if source.has_idle_nodes and source.advice:
            warn(source.advice)
    return None


@contextlib.contextmanager
def world_of(outer: Source | None, count: int, environ: dict[str, str]) -> Iterator[World]:
    """Settle the world, and keep its port from other programs. `environ` may gain an interface."""
    size = outer.values.get(WORLD_SIZE) if outer else None
    if outer is None or (size and size.get() == 1):
        with _reserve_port(_preferred_port()) as port:
            yield World([count], 0, LOOPBACK, port, new_run_id())
    else:
        with _reserve_port(0) as port:
            yield _meet(outer, count, port, environ)


def _preferred_port() -> int:
    resolution = current().resolution
    return (resolution.supplier(MASTER_PORT) and resolution.get(MASTER_PORT)) or 0


@contextlib.contextmanager
def _reserve_port(preferred: int) -> Iterator[int]:
    """Bind without listening: torch's store may still bind there, but nobody is given the port."""
    with socket.socket() as holder:
        try:
            holder.bind(("", preferred))
        except OSError:
            holder.bind(("", 0))
            instead = holder.getsockname()[1]
            warn(f"MASTER_PORT={preferred} is not free, so the ranks meet at {instead}.")
        port = holder.getsockname()[1]
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform != "linux":
            holder.close()  # elsewhere the second bind would fail
        yield port


def _meet(outer: Source, count: int, port: int, environ: dict[str, str]) -> World:
    from mlenv.group.gathering import gather_rows
    from mlenv.group.lifecycle import init
    from mlenv.group.options import rendezvous_seconds

    sharing = outer.values.get(LOCAL_WORLD_SIZE)
    if sharing and sharing.get() > 1:
        warn(
            f"{sharing} says that this node runs mlenv run {sharing.get()} times, and each counts "
            "as a node. Start it once on each node, as with srun --ntasks-per-node=1."
        )
    environment = current().inputs.inherited
    # As an assignment, a node's number is not held to the platform's promise of more ranks.
    rank, size = (outer.values[field].get() if outer.per_node else None for field in WORLD)
    with scoped(rank=rank, world_size=size), init("gloo", timeout=rendezvous_seconds()) as context:
        master = context.master_addr if str(context.init_method).startswith("env://") else None
        is_elsewhere = master is None or outer.launcher.serves_store(environment, master) is False
        name = socket.gethostname() if is_elsewhere else ""
        entries = gather_rows([count, name, port, new_run_id()], context.device)
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            environ["GLOO_SOCKET_IFNAME"] = interface
    _, first_name, first_port, run_id = entries[0]
    counts = [entry[0] for entry in entries]
    return World(counts, context.rank, first_name or master or "", first_port, run_id)
