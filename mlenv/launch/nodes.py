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
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from mlenv.core.parsers import is_loopback
from mlenv.core.threads import start_thread
from mlenv.core.wording import listed, name_ranks
from mlenv.errors import ConfigError, MlenvError, RendezvousError, warn
from mlenv.launch import system
from mlenv.launch.environment import World, new_run_id
from mlenv.launch.placement import Several
from mlenv.launch.rounds import Cause, Interrupted, RoundEnd, Tally
from mlenv.rendezvous import hosting, network

_T = TypeVar("_T")
_TIME_IN_SILENCE = 30.0
_TIME_TO_LEAVE = 3.0
_TIME_TO_TRY_HOST = 4.0  # enough for TCP to repeat a lost request twice
_CLOSED = "mlenv/closed"  # why no round can follow


class _Seat(NamedTuple):
    """What a node tells the others as a round begins."""

    token: str
    host: str
    address: str  # its own, on the route to the store
    master: tuple[str, int]  # should it be node 0; no host if that is the store's machine
    trial: tuple[str, int]  # where it listens as gloo would
    ranks: int
    number: int | None
    most: int
    given_id: str
    run_id: str
    tally: tuple[int, int, int]


class SeveralNodes:
    def __init__(
        self,
        placement: Several,
        count: int,
        port: int,
        say: Callable[[str], None],
        is_ending: Callable[[], bool],
    ) -> None:
        self._placement, self._count, self._port = placement, count, port
        self._say, self._is_ending = say, is_ending
        self._token, self._run_id = os.urandom(6).hex(), placement.run_id or new_run_id()
        # The store's load grows with the nodes.
        self._pause = min(max(0.02, placement.most / 1000), 1.0)
        self._shared: _SharedStore | None = None
        self._handler: elastic.RendezvousHandler | None = None
        self._rounds = 0
        self._round: dist.Store | None = None
        self._seats: list[_Seat] = []
        self._index = 0
        self._closed = ""
        self._answers = 0  # of the store, to tell that it still gives some

    def meet(self, tally: Tally) -> tuple[World, Tally]:
        try:
            world = self._ask(lambda: self._meet(tally), self._placement.timeout + 10)
        except RendezvousError as error:
            if self._shared and self._shared.is_host:  # its store is about to go
                self._tell(functools.partial(self._store.set, _CLOSED, str(error)))
                time.sleep(1 + self._pause)
            reading = "" if self._seats else f"\n{self._placement.reading}".rstrip()
            raise RendezvousError(f"{error}{reading}") from None
        tally = Tally(*map(max, zip(*(seat.tally for seat in self._seats), strict=True)))
        if not (tally.budget or self._placement.is_elastic):
            self.leave("")  # there is nothing more to agree on
        return world, tally

    @property
    def _store(self) -> dist.Store:
        assert self._shared
        return self._shared.store

    def _ask(self, work: Callable[[], _T], patience: float, *, to_the_end: bool = False) -> _T:
        """Run `work` in a thread, since a call of the store may ignore signals and its timeout."""
        result: Future[_T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except MlenvError as error:
                result.set_exception(error)
            except Exception as error:  # torch's have many types
                reason = str(error).partition("\n")[0] or type(error).__name__
                result.set_exception(self._lost_store(reason))

        start_thread("nodes", run, "the nodes cannot meet")
        answers, silent_ticks, ticks = self._answers, 0, 0
        while not wait([result], 0.1).done:  # counted, since the job may be suspended
            if self._is_ending() and not to_the_end:
                raise Interrupted
            silent_ticks, answers = (silent_ticks + 1) * (answers == self._answers), self._answers
            if silent_ticks > patience * 10:
                raise self._lost_store(f"no answer for {patience:g} s")
            if (ticks := ticks + 1) == _TIME_IN_SILENCE * 10 and self._round is None:
                place = self._placement
                self._say(f"waiting for the other nodes at {place.where}. {place.reading}".strip())
        return result.result()

    def _tell(self, work: Callable[[], object]) -> None:
        with contextlib.suppress(MlenvError):
            self._ask(work, _TIME_TO_LEAVE + 2, to_the_end=True)

    def _lost_store(self, reason: str) -> RendezvousError:
        return RendezvousError(
            self._closed
            or f"The nodes' store at {self._placement.where} is gone ({reason}). Check that the "
            "mlenv run of that node still runs, and that no other program has the port."
        )

    def _is_closed(self) -> bool:
        if not self._closed and self._store.check([_CLOSED]):
            self._closed = self._store.get(_CLOSED).decode()
        return bool(self._closed)

    def _poll(self, condition: Callable[[], object], end: float) -> bool:
        while not condition():
            if self._shared and self._is_closed():
                raise RendezvousError(self._closed)
            if time.monotonic() > end or self._is_ending():
                return False
            self._answers += 1
            time.sleep(self._pause)
        return True

    def _gather(
        self, store: dist.Store, name: str, size: int, is_late: Callable[[list[int]], bool]
    ) -> list[str]:
        """Return each node's `name/N`, the same on every node; "" where `is_late` gave up on it."""
        keys, missing = [f"{name}/{index}" for index in range(size)], list(range(size))

        def is_whole() -> bool:
            while missing and store.check([keys[missing[0]]]):
                missing.pop(0)
            return not missing or store.check([name]) or is_late(missing)

        if not self._poll(is_whole, math.inf):
            raise RendezvousError("A signal has come.")
        if not store.check([name]):
            texts = [store.get(key).decode() if store.check([key]) else "" for key in keys]
            store.compare_set(name, "", json.dumps(texts))
        return [str(text) for text in json.loads(store.get(name))]

    # Beginning a round

    def _meet(self, tally: Tally) -> World:
        place, self._round = self._placement, None
        end = time.monotonic() + place.timeout
        if self._shared is None:
            shared = _SharedStore(place)
            if not self._poll(shared.connect, end):
                raise RendezvousError(
                    f"Gave up after {place.timeout:g} s: nothing answers at {place.where} "
                    f"({shared.problem}). Start mlenv run on that node, and check the address."
                )
            self._shared = shared
        store, index, size = self._join_c10d() if place.is_c10d else self._join_static(tally, end)
        end = max(end, time.monotonic() + place.is_c10d * place.read_timeout)

        trial = None if network.named_for_gloo() else network.listen_as_gloo_would()
        with trial or contextlib.nullcontext():
            mine = self._own_seat(tally, trial)
            seats = self._take_seat(store, index, size, mine, end)
            numbers = [seat.number for seat in seats]
            if None not in numbers and len(set(numbers)) == size:
                seats.sort(key=lambda seat: seat.number or 0)
            index = [seat.token for seat in seats].index(self._token)
            if place.number not in (None, index) and not (place.is_elastic or self._seats):
                warn(f"this is node {index}, not {place.number}: the numbers given are not unique.")
            interface = self._choose_interface(store, seats, index, end)
        self._round, self._seats, self._index = store, seats, index
        self._rounds += 1
        self._run_id = max(seats, key=lambda seat: seat.tally[0]).run_id
        host, port = seats[0].master
        counts = [seat.ranks for seat in seats]
        return World(counts, index, host or place.host, port, self._run_id, interface)

    def _own_seat(self, tally: Tally, trial: socket.socket | None) -> _Seat:
        place, shared, host = self._placement, self._shared, socket.gethostname()
        assert shared
        master = place.local_addr or ("" if shared.is_near else shared.address or host)
        listens = trial.getsockname()[:2] if trial else ("", 0)
        return _Seat(
            self._token,
            host,
            shared.address,
            (master, self._port),
            listens,
            self._count,
            place.number,
            place.most,
            place.run_id or "",
            self._run_id,
            tally,
        )

    def _join_static(self, tally: Tally, end: float) -> tuple[dist.Store, int, int]:
        """A node that comes late waits for a round in which it can replace one that was lost."""
        number = self._placement.number or 0

        def has(key: str) -> bool:
            return self._store.check([f"mlenv/{self._rounds}/{key}"])

        while not self._seats and has("seat"):
            if not (tally.budget and self._poll(lambda: has("end"), end)):
                raise self._taken(number)
            ends = json.loads(self._store.get(f"mlenv/{self._rounds}/end"))
            self._rounds += 1
            if any(ends[number : number + 1]) and not self._poll(lambda: has("seat"), end):
                raise self._taken(number)
        return dist.PrefixStore(f"mlenv/{self._rounds}", self._store), number, self._placement.most

    def _taken(self, number: int) -> ConfigError:
        return ConfigError(
            f"another mlenv run is node {number} of the job at {self._placement.where}. Give each "
            "node its own --node-rank and the same --nnodes, or each job its own port."
        )

    def _join_c10d(self) -> tuple[dist.Store, int, int]:
        place, store = self._placement, self._store
        name = place.run_id or "none"
        if place.number is not None and (first := store.compare_set("mlenv/id", "", name)):
            _check_ids([first.decode(), name])
        if self._handler is None:
            settings = {key: math.ceil(value) for key, value in place.torch_settings.items()}
            # With an address, torch does not ask a name server for one.
            address = place.local_addr or socket.gethostname()
            parameters = elastic.RendezvousParameters(
                "c10d", place.where, name, place.fewest, place.most, address, **settings
            )
            self._handler = create_handler(store, C10dRendezvousBackend(store, name), parameters)
        waiting = f"mlenv/waiting/{name}"
        for key in (waiting, f"{waiting}/{place.number}"):
            store.add(key, 1)
        try:
            info = self._handler.next_rendezvous()
        except elastic.RendezvousTimeoutError:
            if place.number is None or place.is_elastic:
                came = f"{store.add(waiting, 0)} came, and {place.fewest} are needed"
                raise self._gave_up(f"Of the nodes with --rdzv-id {name}, {came}") from None
            missing = [n for n in range(place.most) if not store.add(f"{waiting}/{n}", 0)]
            raise self._gave_up(f"Missing: {_name_nodes(missing)}") from None
        except (elastic.RendezvousClosedError, elastic.RendezvousGracefulExitError):
            reason = self._closed if self._is_closed() else f"The job {name!r} has ended."
            raise RendezvousError(reason) from None
        for key in (waiting, f"{waiting}/{place.number}"):
            store.add(key, -1)
        return dist.PrefixStore("mlenv", info.store), info.rank, info.world_size

    def _gave_up(self, finding: str) -> RendezvousError:
        place = self._placement
        return RendezvousError(
            f"Gave up after {place.timeout:g} s of waiting for the nodes at {place.where}. "
            f"{finding}. Check that mlenv run has started on each, with the same flags."
        )

    def _take_seat(
        self, store: dist.Store, index: int, size: int, mine: _Seat, end: float
    ) -> list[_Seat]:
        key, text = f"seat/{index}", json.dumps(mine)
        store.set(key, text)  # in place of one that was killed while it waited

        def is_late(missing: list[int]) -> bool:
            if store.get(key).decode() != text:
                raise self._taken(index)
            if time.monotonic() > end:
                absent = [n for n in missing if not store.check([f"seat/{n}"])]
                raise self._gave_up(f"Missing: {_name_nodes(absent)}")
            return False

        seats = [_Seat(*json.loads(each)) for each in self._gather(store, "seat", size, is_late)]
        _check_ids([seat.given_id for seat in seats])
        if len(sizes := sorted({mine.most, *(seat.most for seat in seats)})) > 1:
            raise ConfigError(f"the nodes differ in --nnodes: {sizes}. Give them the same.")
        if seats[index].token != self._token:
            raise self._taken(index)
        return seats

    def _choose_interface(
        self, store: dist.Store, seats: list[_Seat], index: int, end: float
    ) -> str | None:
        """Return the one for gloo, if the address of a host's name would not do.

        On stock Debian the name points at loopback, and elsewhere it may be on a second network.
        """
        mine, addresses = seats[index], {seat.address for seat in seats}
        if len(addresses) == 1 or all(map(is_loopback, addresses)):
            return None
        host, port = seats[(index + 1) % len(seats)].trial
        is_cut_off = host and not network.can_connect(host, port, _TIME_TO_TRY_HOST)
        store.set(f"trial/{index}", "cut off" if is_cut_off else "fine")
        end = max(end, time.monotonic() + 2 * _TIME_TO_TRY_HOST)
        trials = self._gather(store, "trial", len(seats), lambda _: time.monotonic() > end)
        if network.named_for_gloo() or (mine.trial[0] and "cut off" not in trials):
            return None
        if is_loopback(mine.address):
            return network.towards(min(each for each in addresses if not is_loopback(each)))
        return network.with_address(mine.address)

    # While the ranks run

    @contextlib.contextmanager
    def watch(
        self, is_failing: Callable[[], bool], end_the_ranks: Callable[[], None]
    ) -> Iterator[None]:
        store, is_over, lock = self._round, threading.Event(), threading.Lock()

        def run(store: dist.Store) -> None:
            has_ended = False
            # Without the store nothing restarts, which is no reason to end healthy ranks.
            with contextlib.suppress(RuntimeError, elastic.RendezvousError):
                while not is_over.wait(max(0.1, self._pause)):
                    self._is_closed()  # its reason may go with the store
                    store.add(f"beat/{self._index}", 1)
                    if not has_ended and (is_failing() or self._has_newcomer(store)):
                        store.set("alarm", "1")
                    if not has_ended and (has_ended := store.check(["alarm"])):
                        with lock:
                            if not is_over.is_set():
                                end_the_ranks()

        if store:
            start_thread("nodes", lambda: run(store), "the other nodes take this one for lost")
        try:
            yield
        finally:
            with lock:
                is_over.set()

    def _has_newcomer(self, store: dist.Store) -> bool:
        is_wanted = self._placement.is_elastic and not store.check(["finishing"])
        return bool(is_wanted and self._handler and self._handler.num_nodes_waiting())

    # Ending a round

    def conclude(self, own: RoundEnd) -> RoundEnd:
        store = self._round
        if store is None:
            return own
        try:
            if not self._is_ending():
                return self._ask(lambda: self._conclude(store, own), self._placement.read_timeout)
            if self._placement.is_elastic:  # the others may go on without this node
                self._tell(lambda: self._post(store, own))
        except Interrupted:
            pass
        except RendezvousError as error:
            if own.needs_restart and not self._is_ending():
                self._say(f"cannot restart. {error}")
        if own.was_cut_short:
            return RoundEnd(
                Cause("echo", 0, 1, "the ranks were ended for another node"), True, True
            )
        return own._replace(is_final=True)

    def _post(self, store: dist.Store, own: RoundEnd) -> None:
        store.set("alarm" if own.cause else "finishing", "1")
        store.set(f"end/{self._index}", json.dumps(own))

    def _conclude(self, store: dist.Store, own: RoundEnd) -> RoundEnd:
        self._post(store, own)
        beats: dict[int, int] = {}
        polls = 0

        def are_lost(missing: list[int]) -> bool:
            """Tell whether all that have not posted their end have also ceased to beat."""
            nonlocal beats, polls
            polls += 1
            if polls > 1 and polls * self._pause < self._placement.time_to_be_lost:
                return False
            absent = [n for n in missing if not store.check([f"end/{n}"])]
            earlier, beats, polls = beats, {n: store.add(f"beat/{n}", 0) for n in absent}, 1
            return beats.items() <= earlier.items()

        texts = self._gather(store, "end", len(self._seats), are_lost)
        ends = [RoundEnd(*json.loads(text)) for text in texts if text]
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
        if self._shared:
            self._tell(lambda: self._leave(signal_name))
        self._shared = self._handler = self._round = None  # which frees the port

    def _leave(self, signal_name: str) -> None:
        shared, store, place = self._shared, self._round, self._placement
        assert shared
        ends_the_job = shared.is_host or not (signal_name and place.is_elastic)
        if not self._seats:
            if signal_name and not place.is_c10d:
                self._store.delete_key(f"mlenv/0/seat/{place.number}")
            return
        if signal_name and ends_the_job:
            self._store.set(_CLOSED, f"The mlenv run on {socket.gethostname()} got {signal_name}.")
        if self._handler and ends_the_job:
            self._handler.shutdown()
        if store is None:
            time.sleep(shared.is_host * (1 + self._pause))  # the others are meeting, and read why
        elif store.add("left", 1) == len(self._seats):
            shared.remove_file()
        elif shared.is_host:
            system.wait_until(lambda: store.add("left", 0) == len(self._seats), _TIME_TO_LEAVE)


class _SharedStore:
    """Torch's store at the nodes' endpoint, which this node may have to serve."""

    store: dist.Store

    def __init__(self, placement: Several) -> None:
        self._placement = placement
        self._server: dist.Store | None = None
        self.is_host = False
        self.is_near = False  # it is on this machine
        self.address = ""  # this node's, on the route to it
        self.problem = ""

    def connect(self) -> bool:
        place = self._placement
        if place.file:
            self.store = dist.FileStore(place.file, -1)
            return True
        if self._server is None and (place.serves or (place.serves is None and self._is_here())):
            self._serve()
        try:
            with hosting.probe(place.host, place.port) as connection:
                self.address, theirs = connection.getsockname()[0], connection.getpeername()[0]
        except (OSError, UnicodeError) as error:
            self.problem = str(error)
            time.sleep(0.1)
            return False
        self.store = hosting.connect(place.host, place.port, place.read_timeout)
        if self._server:  # the address may have led to another node's
            self.store.add(key := f"mlenv/host/{os.urandom(6).hex()}", 1)
            self.is_host = self._server.check([key])
        self.is_near = self.is_host or self.address == theirs or is_loopback(self.address)
        return True

    def _is_here(self) -> bool:
        """Tell whether the endpoint is an address of this machine, or may be forwarded to it."""
        with contextlib.suppress(OSError, UnicodeError):
            for family, _, _, _, address in socket.getaddrinfo(self._placement.host, 0):
                with contextlib.suppress(OSError), socket.socket(family) as probe:
                    probe.bind(address)
                    return True
        return self._placement.number == 0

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

    def remove_file(self) -> None:
        if self._placement.file:
            os.remove(self._placement.file)


def _check_ids(ids: Sequence[str]) -> None:
    if len(names := sorted(set(ids))) > 1:
        raise ConfigError(
            f"the nodes that met differ in --rdzv-id: {', '.join(map(repr, names))}. Give them "
            "the same or, if these are two jobs, each its own port."
        )


def _name_nodes(numbers: Sequence[int]) -> str:
    return name_ranks(numbers).replace("rank", "node")
