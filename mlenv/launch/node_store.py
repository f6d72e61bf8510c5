"""The store that the launchers of several nodes share, and how to wait on it without hanging."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from mlenv.core.parsers import is_loopback
from mlenv.core.threads import start_thread
from mlenv.errors import MlenvError, RendezvousError
from mlenv.launch.placement import Several
from mlenv.launch.rounds import Interrupted
from mlenv.rendezvous import hosting

_T = TypeVar("_T")
_CLOSED = "mlenv/closed"
_TIME_FOR_LAST_WORDS = 5.0


class NodeStore:
    def __init__(self, placement: Several, is_ending: Callable[[], bool]) -> None:
        self._placement, self._is_ending = placement, is_ending
        self._server: dist.Store | None = None
        self._client: dist.Store | None = None
        self._answers = 0  # counted, to tell that it still gives some
        self._problem = ""  # why it could not be reached
        self._closed = ""  # why no round can follow
        self.pause = min(max(0.02, placement.most / 1000), 1.0)  # its load grows with the nodes
        self.is_host = False
        self.is_near = False  # it is on this machine
        self.address = ""  # this node's, on the route to it

    @property
    def keys(self) -> dist.Store:
        assert self._client
        return self._client

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def connect(self, end: float) -> None:
        place = self._placement
        if place.file:
            self._client = dist.FileStore(place.file, -1)
        elif not self.poll(self._try_to_connect, end):
            raise RendezvousError(
                f"Gave up after {place.timeout:g} s: nothing answers at {place.where} "
                f"({self._problem}). Start mlenv run on that node, and check the address."
            )

    def disconnect(self) -> None:
        self._client = self._server = None

    def _try_to_connect(self) -> bool:
        place = self._placement
        if self._server is None and (self._may_be_here() if place.serves is None else place.serves):
            self._serve()
        try:
            with hosting.probe(place.host, place.port) as connection:
                self.address, theirs = connection.getsockname()[0], connection.getpeername()[0]
        except (OSError, UnicodeError) as error:
            self._problem = str(error)
            time.sleep(0.1)
            return False
        self._client = hosting.connect(place.host, place.port, place.read_timeout)
        if self._server:  # the address may have led to another node's
            self.keys.add(key := f"mlenv/host/{os.urandom(6).hex()}", 1)
            self.is_host = self._server.check([key])
        self.is_near = self.is_host or self.address == theirs or is_loopback(self.address)
        return True

    def _may_be_here(self) -> bool:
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
                url = "" if place.use_libuv is None else f"?use_libuv={place.use_libuv:d}"
                self._server = hosting.serve(place.host, place.port, url=url)
        if place.serves and not self._server:
            raise RendezvousError(
                f"Cannot listen at {place.where}, since the port is taken. End the job or program "
                "that has it, or give every node another port."
            )

    def ask(self, work: Callable[[], _T], patience: float, *, despite_signal: bool = False) -> _T:
        """Run `work` in a thread, since a call of the store may ignore signals and its timeout."""
        result: Future[_T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except (MlenvError, Interrupted) as error:
                result.set_exception(error)
            except Exception as error:  # torch's have many types
                result.set_exception(self._gone(str(error).partition("\n")[0] or repr(error)))

        start_thread("nodes", run, "the nodes cannot meet")
        answers, silent_ticks = self._answers, 0
        while not wait([result], 0.1).done:  # counted, since the job may be suspended
            if self._is_ending() and not despite_signal:
                wait([result], 1)  # it stops at its next poll, and should not lose the store before
                raise Interrupted
            silent_ticks, answers = (silent_ticks + 1) * (answers == self._answers), self._answers
            if silent_ticks > patience * 10:
                raise self._gone(f"no answer for {patience:g} s")
        return result.result()

    def tell(self, work: Callable[[], object]) -> None:
        """For a node that is about to exit, whatever the answer."""
        with contextlib.suppress(MlenvError, Interrupted):
            self.ask(work, _TIME_FOR_LAST_WORDS, despite_signal=True)

    def _gone(self, reason: str) -> RendezvousError:
        return RendezvousError(
            self._closed
            or f"The nodes' store at {self._placement.where} is gone ({reason}). Check that the "
            "mlenv run of that node still runs, and that no other program has the port."
        )

    def close(self, reason: str) -> None:
        """Tell every node that no round can follow."""
        self.keys.compare_set(_CLOSED, "", reason)

    def why_closed(self) -> str:
        if not self._closed and self._client and self._client.check([_CLOSED]):
            self._closed = self._client.get(_CLOSED).decode()
        return self._closed

    def poll(self, condition: Callable[[], object], end: float) -> bool:
        while not condition():
            if self._is_ending():
                raise Interrupted
            if reason := self.why_closed():
                raise RendezvousError(reason)
            if time.monotonic() > end:
                return False
            self._answers += 1
            time.sleep(self.pause)
        return True

    def gather(
        self, keys: dist.Store, name: str, size: int, give_up: Callable[[list[int]], bool]
    ) -> list[str]:
        """Return each node's `name/N`, the same on every node; "" for those that were given up."""
        missing = list(range(size))

        def is_whole() -> bool:
            while missing and keys.check([f"{name}/{missing[0]}"]):
                missing.pop(0)
            return not missing or keys.check([name]) or give_up(missing)

        self.poll(is_whole, math.inf)
        if not keys.check([name]):  # the first node to get here decides for all
            each = (f"{name}/{index}" for index in range(size))
            texts = [keys.get(key).decode() if keys.check([key]) else "" for key in each]
            keys.compare_set(name, "", json.dumps(texts))
        return [str(text) for text in json.loads(keys.get(name))]
