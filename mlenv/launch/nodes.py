"""`mlenv run` on several nodes. Their launchers share a store, to begin and end each round alike.

Nodes that have numbers need no more than that. Under c10d, torch's elastic rendezvous first says
which nodes take part. The ranks never use this store: each round's rank 0 opens a new one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from mlenv.core.fields import T, is_loopback
from mlenv.core.threads import Task, say, start_thread
from mlenv.core.wording import listed, name_ranks
from mlenv.errors import ConfigError, MlenvError, RendezvousError, warn
from mlenv.launch.attempts import Cause, Interrupted, RestartCounts, RoundEnd
from mlenv.launch.job import Layout, new_run_id
from mlenv.launch.placement import Several
from mlenv.rendezvous import hosting
from mlenv.rendezvous.network import TIME_TO_TRY_HOST, InterfaceTrial, is_cut_off

_TIME_IN_SILENCE = 30.0


class _Seat(NamedTuple):
    """What a node tells the others as a round begins."""

    token: str
    host: str
    address: str  # its own, on the route to the store
    master: tuple[str, int]  # should it be node 0; no host if that is the store's machine
    trial: tuple[str, int]  # see `InterfaceTrial`
    ranks: int
    number: int | None
    most: int
    given_id: str
    run_id: str
    counts: tuple[int, int, int]


class SeveralNodes:
    def __init__(self, placement: Several, ranks: int, port: int, is_ending: Callable[[], bool]):
        self._placement, self._is_ending = placement, is_ending
        self._ranks, self._port = ranks, port
        self._token, self._run_id = os.urandom(6).hex(), placement.run_id or new_run_id()
        self._store = NodeStore(placement, is_ending)
        self._handler: elastic.RendezvousHandler | None = None
        self._rounds = 0
        self._round: dist.Store | None = None  # the keys of the one that has begun
        self._seats: list[_Seat] = []  # of the last that this node had a part in
        self._index = 0
        self._leaving = 0  # how many nodes are about to read the last of the store, and leave

    def meet(self, counts: RestartCounts) -> tuple[Layout, RestartCounts]:
        place, store, has_met = self._placement, self._store, threading.Event()
        notice = f"mlenv run: waiting for the other nodes at {place.where}. {place.reading}".strip()

        def say_if_slow() -> None:
            if not has_met.wait(_TIME_IN_SILENCE):
                say(notice)

        start_thread("notice", say_if_slow, "a message is lost")
        try:
            layout = store.ask(lambda: self._meet(counts), place.timeout + 10)
        except (ConfigError, RendezvousError) as error:
            if store.is_host:  # the others would only see the store go
                store.tell(functools.partial(store.close, str(error)))
                time.sleep(1 + store.pause)
            if isinstance(error, ConfigError):
                raise
            raise RendezvousError(
                f"{error}\n{'' if self._seats else place.reading}".strip()
            ) from None
        finally:
            has_met.set()
        counts = RestartCounts(*map(max, zip(*(seat.counts for seat in self._seats), strict=True)))
        if not (counts.budget or place.is_elastic):
            self._leaving = len(self._seats)
            self.leave("")  # there is nothing more to agree on, and the next job may want the port
        return layout, counts

    def _meet(self, counts: RestartCounts) -> Layout:
        place, self._round, self._leaving = self._placement, None, 0
        end = time.monotonic() + place.timeout
        if not self._store.is_connected:
            self._store.connect(end)
        keys, index, size = self._join_c10d() if place.is_c10d else self._join_static(counts, end)
        end = max(end, time.monotonic() + place.is_c10d * place.read_timeout)

        with contextlib.closing(InterfaceTrial()) as trial:
            seats = self._take_seat(keys, index, size, self._own_seat(counts, trial.place), end)
            if len({seat.number for seat in seats} - {None}) == size:
                seats.sort(key=lambda seat: seat.number or 0)
            index = [seat.token for seat in seats].index(self._token)
            if place.number not in (None, index) and not (place.is_elastic or self._seats):
                warn(f"this is node {index}, not {place.number}: the numbers given are not unique.")
            interface = self._choose_interface(trial, keys, seats, index, end)
        self._round, self._seats, self._index = keys, seats, index
        self._rounds += 1
        self._run_id = max(seats, key=lambda seat: seat.counts[0]).run_id  # not a newcomer's
        (host, port), sizes = seats[0].master, [seat.ranks for seat in seats]
        return Layout(sizes, index, host or place.host, port, self._run_id, interface)

    def _own_seat(self, counts: RestartCounts, trial: tuple[str, int]) -> _Seat:
        place, store, host = self._placement, self._store, socket.gethostname()
        return _Seat(
            self._token,
            host,
            store.address,
            (place.local_addr or ("" if store.is_near else store.address or host), self._port),
            trial,
            self._ranks,
            place.number,
            place.most,
            place.run_id or "",
            self._run_id,
            counts,
        )

    def _join_static(self, counts: RestartCounts, end: float) -> tuple[dist.Store, int, int]:
        """A node that comes late waits for a round in which it can replace one that was lost."""
        store, number = self._store, self._placement.number or 0

        def has(key: str) -> bool:
            return store.keys.check([f"mlenv/{self._rounds}/{key}"])

        while not self._seats and has("seat"):
            if not (counts.budget and store.poll(lambda: has("end"), end)):
                raise self._taken(number)
            ends = json.loads(store.keys.get(f"mlenv/{self._rounds}/end"))
            self._rounds += 1
            if any(ends[number : number + 1]) and not store.poll(lambda: has("seat"), end):
                raise self._taken(number)
        return dist.PrefixStore(f"mlenv/{self._rounds}", store.keys), number, self._placement.most

    def _join_c10d(self) -> tuple[dist.Store, int, int]:
        place, keys, name = self._placement, self._store.keys, self._placement.run_id or "none"
        if place.number is not None:  # otherwise, as under torchrun, jobs may share an endpoint
            _check_ids([keys.compare_set("mlenv/id", "", name).decode(), name])
        if self._handler is None:
            settings = {key: math.ceil(value) for key, value in place.torch_settings.items()}
            address = place.local_addr or socket.gethostname()  # or torch would look one up
            parameters = elastic.RendezvousParameters(
                "c10d", place.where, name, place.fewest, place.most, address, **settings
            )
            self._handler = create_handler(keys, C10dRendezvousBackend(keys, name), parameters)
        waiting = f"mlenv/waiting/{name}"
        for key in (waiting, f"{waiting}/{place.number}"):
            keys.add(key, 1)
        try:
            info = self._handler.next_rendezvous()
        except elastic.RendezvousTimeoutError:
            if place.number is None or place.is_elastic:
                came = f"{keys.add(waiting, 0)} came, and {place.fewest} are needed"
                raise self._gave_up(f"Of the nodes with --rdzv-id {name}, {came}") from None
            missing = [n for n in range(place.most) if not keys.add(f"{waiting}/{n}", 0)]
            raise self._gave_up(f"Missing: {_name_nodes(missing)}") from None
        except (elastic.RendezvousClosedError, elastic.RendezvousGracefulExitError):
            reason = self._store.why_closed() or f"The job with --rdzv-id {name} has ended."
            raise RendezvousError(reason) from None
        for key in (waiting, f"{waiting}/{place.number}"):
            keys.add(key, -1)
        return dist.PrefixStore("mlenv", info.store), info.rank, info.world_size

    def _take_seat(
        self, keys: dist.Store, index: int, size: int, mine: _Seat, end: float
    ) -> list[_Seat]:
        key, text = f"seat/{index}", json.dumps(mine)
        keys.set(key, text)  # perhaps in place of one that was killed while it waited

        def give_up(missing: list[int]) -> bool:
            if keys.get(key).decode() != text:
                raise self._taken(index)
            if time.monotonic() > end:
                absent = [n for n in missing if not keys.check([f"seat/{n}"])]
                raise self._gave_up(f"Missing: {_name_nodes(absent)}")
            return False

        seats = [_Seat(*json.loads(s)) for s in self._store.gather(keys, "seat", size, give_up)]
        _check_ids([seat.given_id for seat in seats])
        if len(sizes := sorted({mine.most, *(seat.most for seat in seats)})) > 1:
            raise ConfigError(f"the nodes differ in --nnodes: {sizes}. Give them the same.")
        if seats[index].token != self._token:
            raise self._taken(index)
        return seats

    def _taken(self, number: int) -> ConfigError:
        return ConfigError(
            f"another mlenv run is node {number} of the job at {self._placement.where}. Give each "
            "node its own --node-rank and the same --nnodes, or each job its own port."
        )

    def _gave_up(self, finding: str) -> RendezvousError:
        place = self._placement
        return RendezvousError(
            f"Gave up after {place.timeout:g} s of waiting for the nodes at {place.where}. "
            f"{finding}. Check that mlenv run has started on each, with the same flags."
        )

    def _choose_interface(
        self, trial: InterfaceTrial, keys: dist.Store, seats: list[_Seat], index: int, end: float
    ) -> str | None:
        addresses = {seat.address for seat in seats}
        if len(addresses) == 1 or all(map(is_loopback, addresses)):
            return None
        has_failed = is_cut_off(*seats[(index + 1) % len(seats)].trial, TIME_TO_TRY_HOST)
        keys.set(f"trial/{index}", "cut off" if has_failed else "fine")
        end = max(end, time.monotonic() + 2 * TIME_TO_TRY_HOST)
        trials = self._store.gather(keys, "trial", len(seats), lambda _: time.monotonic() > end)
        peer = min(each for each in addresses if not is_loopback(each))
        return trial.interface(seats[index].address, peer, has_failed="cut off" in trials)

    @contextlib.contextmanager
    def watch(
        self, is_failing: Callable[[], bool], end_the_ranks: Callable[[], None]
    ) -> Iterator[None]:
        is_over, lock = threading.Event(), threading.Lock()

        def run(keys: dist.Store) -> None:
            is_alarmed = False
            # Without the store nothing restarts, which is no reason to end healthy ranks.
            with contextlib.suppress(RuntimeError, elastic.RendezvousError):
                while not is_over.wait(max(0.1, self._store.pause)):
                    keys.add(f"beat/{self._index}", 1)
                    self._store.why_closed()  # now, since the reason may go with the store
                    if not is_alarmed and (is_failing() or self._has_newcomer(keys)):
                        keys.set("alarm", "1")
                    if not is_alarmed and (is_alarmed := keys.check(["alarm"])):
                        with lock:
                            if not is_over.is_set():
                                end_the_ranks()

        if self._round:
            work = functools.partial(run, self._round)
            start_thread("nodes", work, "the other nodes take this one for lost")
        try:
            yield
        finally:
            with lock:
                is_over.set()

    def _has_newcomer(self, keys: dist.Store) -> bool:
        is_wanted = len(self._seats) < self._placement.most and not keys.check(["finishing"])
        return bool(is_wanted and self._handler and self._handler.num_nodes_waiting())

    def conclude(self, own: RoundEnd) -> RoundEnd:
        keys, store = self._round, self._store
        if keys is None:
            return own
        try:
            if not self._is_ending():
                return store.ask(lambda: self._conclude(keys, own), self._placement.read_timeout)
            if self._placement.is_elastic:  # the others may go on without this node
                store.tell(lambda: self._post(keys, own))
        except Interrupted:
            pass
        except RendezvousError as error:
            if own.needs_restart:
                say(f"mlenv run: cannot restart. {error}")
        if own.was_cut_short and not self._is_ending():
            own = RoundEnd(Cause("echo", 0, 1, "the ranks were ended for another node's failure"))
        return own._replace(is_final=True)

    def _post(self, keys: dist.Store, own: RoundEnd) -> None:
        keys.set("alarm" if own.cause else "finishing", "1")
        keys.set(f"end/{self._index}", json.dumps(own))

    def _conclude(self, keys: dist.Store, own: RoundEnd) -> RoundEnd:
        self._post(keys, own)
        beats: dict[int, int] = {}
        polls = 0

        def are_lost(missing: list[int]) -> bool:
            """Tell whether all that have not posted their end have also ceased to beat."""
            nonlocal beats, polls
            polls += 1
            if polls > 1 and polls * self._store.pause < self._placement.time_to_be_lost:
                return False
            absent = [n for n in missing if not keys.check([f"end/{n}"])]
            earlier, beats, polls = beats, {n: keys.add(f"beat/{n}", 0) for n in absent}, 1
            return beats.items() <= earlier.items()

        texts = self._store.gather(keys, "end", len(self._seats), are_lost)
        ends = [RoundEnd(*json.loads(text)) for text in texts if text]
        self._leaving = len(ends)
        causes = [Cause(*end.cause) for end in ends if end.cause]
        if lost := [index for index, text in enumerate(texts) if not text]:
            hosts = listed(sorted({self._seats[index].host for index in lost}))
            causes.append(Cause("lost node", 0, 1, f"lost {_name_nodes(lost)} ({hosts})"))
        return RoundEnd(
            min(causes, key=Cause.order, default=None),
            was_cut_short=any(end.was_cut_short for end in ends),
            is_final=bool(lost) and not self._placement.can_replace_a_node,
        )

    def leave(self, signal_name: str) -> None:
        if self._store.is_connected:
            self._store.tell(lambda: self._leave(signal_name))
        self._handler = self._round = None
        self._store.disconnect()

    def _leave(self, signal_name: str) -> None:
        store, keys, place, size = self._store, self._round, self._placement, len(self._seats)
        if not size:
            if signal_name and not place.is_c10d:
                store.keys.delete_key(f"mlenv/0/seat/{place.number}")
            return
        if store.is_host or not (signal_name and place.is_elastic):
            if signal_name:
                store.close(f"The mlenv run on {socket.gethostname()} got {signal_name}.")
            if self._handler and (signal_name or self._index == 0):
                self._handler.shutdown()  # which sends away the nodes that wait for a place
        self._handler = None  # ends its heartbeats
        if keys and keys.add("left", 1) == size and place.file:
            os.remove(place.file)
        # The host stays until the others have read what they need.
        if store.is_host and keys and self._leaving and not signal_name:
            end = time.monotonic() + place.read_timeout
            store.poll(lambda: keys.add("left", 0) >= self._leaving, end)
        elif store.is_host:
            time.sleep(1 + store.pause)


def _check_ids(ids: Sequence[str]) -> None:
    if len(names := sorted(set(ids))) > 1:
        raise ConfigError(
            f"the nodes that met differ in --rdzv-id: {', '.join(map(repr, names))}. Give them "
            "the same or, if these are two jobs, each its own port."
        )


def _name_nodes(numbers: Sequence[int]) -> str:
    return name_ranks(numbers).replace("rank", "node")


_CLOSED = "mlenv/closed"
_TIME_FOR_LAST_WORDS = 5.0


class NodeStore:
    """The store that the launchers share, and how to wait on it without hanging."""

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

    def ask(self, work: Callable[[], T], patience: float, *, despite_signal: bool = False) -> T:
        """Wait for `work` as long as the store answers."""
        task, answers, silent_ticks = Task(work), self._answers, 0
        while not task.done.wait(0.1):  # counted, since the job may be suspended
            if self._is_ending() and not despite_signal:
                task.done.wait(1)  # it stops at its next poll, and should not lose the store before
                raise Interrupted
            silent_ticks, answers = (silent_ticks + 1) * (answers == self._answers), self._answers
            if silent_ticks > patience * 10:
                raise self._gone(f"no answer for {patience:g} s")
        try:
            return task.result()
        except (MlenvError, Interrupted):
            raise
        except Exception as error:  # torch's have many types
            raise self._gone(str(error).partition("\n")[0] or repr(error)) from None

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
