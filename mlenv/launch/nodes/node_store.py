"""The store that the launchers share: serving it, and reaching it. The ranks have another."""

from __future__ import annotations

import contextlib
import os
import socket

import torch.distributed as dist

from mlenv.core.fields import is_loopback
from mlenv.core.log import debug
from mlenv.errors import RendezvousError
from mlenv.launch.placement import Several
from mlenv.rendezvous import hosting

# Torch's own timeout would count a suspension, so the agent keeps the deadline instead.
_NO_TIMEOUT = 20 * 24 * 3600.0


class NodeStore:
    """This node's way to the store, and what it has learnt of the route."""

    def __init__(self, placement: Several) -> None:
        self._placement = placement
        self._server: dist.Store | None = None
        self.problem = "no answer"  # why it could not be reached
        self.is_host = False
        self.is_near = False  # it is on this machine
        self.address = ""  # this node's, on the route to it

    def try_to_connect(self) -> dist.Store | None:
        """Return a client, or None if nothing listens yet. Serve first, if that is our part."""
        place = self._placement
        if place.file:
            return dist.FileStore(place.file, -1)
        if self._server is None and self._should_serve():
            self._serve()
        try:
            route = hosting.reach(place.host, place.port)
        except OSError as error:
            self.problem = str(error)
            return None
        self.address = route.own_address
        client = route.connect(place.read_timeout, _NO_TIMEOUT)
        if self._server:  # the address may have led to another node's
            key = f"mlenv/host/{os.urandom(6).hex()}"
            client.add(key, 1)
            self.is_host = self._server.check([key])
        is_local_route = self.address == route.servers_address or is_loopback(self.address)
        self.is_near = self.is_host or is_local_route
        debug("reached the nodes' store at %s", place.where)
        return client

    def is_dead(self) -> bool:
        """Tell whether the endpoint's machine says that nothing listens there."""
        try:
            hosting.reach(self._placement.host, self._placement.port)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def why_gone(self, finding: str) -> str:
        return (
            f"The nodes' store at {self._placement.where} is gone ({finding}). Check that the "
            "mlenv run of that node still runs, and that no other program has the port."
        )

    def _should_serve(self) -> bool:
        """Follow the placement. Where that leaves it open, serve if the address is ours."""
        if self._placement.serves is not None:
            return self._placement.serves
        with contextlib.suppress(OSError, UnicodeError):
            for family, _, _, _, address in socket.getaddrinfo(self._placement.host, 0):
                with contextlib.suppress(OSError), socket.socket(family) as probe:
                    probe.bind(address)
                    return True
        return self._placement.number == 0  # to which the address may be forwarded

    def _serve(self) -> None:
        place = self._placement
        if not hosting.is_taken(place.port):
            with contextlib.suppress(RuntimeError):  # another node on this machine was quicker
                self._server = hosting.serve(place.host, place.port, use_libuv=place.use_libuv)
        if place.serves and not self._server:
            raise RendezvousError(
                f"Cannot listen at {place.where}, since the port is taken. End the job or program "
                "that has it, or give every node another port."
            )
