"""Takes the roll: reads every rank's message, and answers with a fault or with its place."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from mlenv.core import wire
from mlenv.core.threads import start_thread
from mlenv.core.waiting import Deadline
from mlenv.core.wording import name_ranks
from mlenv.rendezvous import protocol
from mlenv.rendezvous.protocol import CHECK_INS, CheckIn, Fault, Queue, Readiness
from mlenv.rendezvous.roster import Roster, another_job

if TYPE_CHECKING:
    from torch.distributed import Store


_BATCH = 512
# After a certain fault the store stays up this long for ranks that are still starting, so that
# they learn the cause and do not wait for a master that has gone.
LINGER = 3.0
_TIME_TO_HEAR = 0.5
_TIME_TO_CONFIRM = 0.5


class _Reader:
    """Reads a queue without ever blocking on a ticket whose taker died before writing."""

    def __init__(self, store: Store, queue: Queue, last_ticket: int) -> None:
        self.last_ticket = last_ticket
        self._store, self._queue = store, queue
        self._unread: list[int] = []

    def news(self) -> Iterator[tuple[int, bytes]]:
        taken = min(self._store.add(self._queue.counter, 0), self.last_ticket + _BATCH)
        tickets = [*self._unread, *range(self.last_ticket + 1, taken + 1)]
        self.last_ticket = max(taken, self.last_ticket)
        keys = {ticket: self._queue.message(ticket) for ticket in tickets}
        if keys and not self._store.check(list(keys.values())):
            keys = self._written(keys)
        self._unread = [ticket for ticket in tickets if ticket not in keys][-_BATCH:]
        if keys:
            yield from zip(keys, self._store.multi_get(list(keys.values())), strict=True)

    def _written(self, keys: dict[int, str]) -> dict[int, str]:
        """Halve a batch that is not all there, since few tickets lag at any time."""
        items = list(keys.items())
        written: dict[int, str] = {}
        if len(items) > 1:
            for half in (dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])):
                written |= half if self._store.check(list(half.values())) else self._written(half)
        return written


class Collector:
    def __init__(
        self,
        store: Store,
        master: CheckIn,
        deadline: Deadline,
        where: str,
        tasks_by_host: Mapping[str, int],
        hint: str = "",
        is_held: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.roster = Roster(master, tasks_by_host)
        self.stop = threading.Event()
        self.fault: Fault | None = None
        self._store, self._master, self._deadline, self._where = store, master, deadline, where
        self._is_held = is_held  # by a living process of the last round, for a rank
        self._newcomers: dict[int, CheckIn] = {}  # by ticket; they claim a rank that is held
        self._hint = hint  # another reason why ranks may be missing
        self._closing_time = deadline.seconds
        self._has_timed_out = False
        self._nonce = os.urandom(8).hex()
        self._tickets: dict[int, CheckIn] = {}
        self._admitted = False
        self._status, self._status_time = "", 0.0

        # The store may have outlived earlier rounds. Whoever is still waiting takes a new ticket.
        last_ticket = store.add(CHECK_INS.counter, 0)
        first_ticket = max(store.add(protocol.FIRST_TICKET, 0), last_ticket - 1_000_000)
        store.add(protocol.FIRST_TICKET, last_ticket - first_ticket)
        self._heard_before = store.add(protocol.HEARD, 0)
        self._check_ins = _Reader(store, CHECK_INS, last_ticket)
        self._confirmations = _Reader(store, Queue(protocol.round_prefix(self._nonce)), 0)
        self._post_notice(is_open=True)
        self._answer(dict.fromkeys(range(first_ticket + 1, last_ticket + 1), protocol.Again()))

    def someone_awaits_next_round(self) -> bool:
        return self._store.add(CHECK_INS.counter, 0) > self._check_ins.last_ticket

    def start(self) -> None:
        self.thread = start_thread("collector", self._run, "the roll call ends", self._give_up)

    def _give_up(self) -> None:
        who = f"Rank {self._master.rank} on {self._master.place}"
        self._conclude(lambda: Fault("roll call", f"{who} cannot take the roll. See its output."))

    def _run(self) -> None:
        self._conclude(self._take_roll)

    def _conclude(self, find_fault: Callable[[], Fault | None]) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone, as each rank will notice
            self.fault = find_fault()
            self._post_notice(is_open=self.fault is not None)
            self._store.set(
                protocol.verdict_key(self._nonce), wire.encode(self.fault or self.roster.go())
            )
            if self.fault:
                self._spread(self.fault)
                self._post_notice(is_open=False)

    def _take_roll(self) -> Fault | None:
        pause = 0.001
        while True:
            progress = len(self.roster.present) + len(self.roster.ready)
            if fault := self._read_check_ins() or self._read_confirmations():
                return fault
            if self.roster.is_ready:
                return None
            if self.stop.is_set():
                who = f"Rank {self._master.rank} on {self._master.place}, which takes the roll,"
                return Fault(
                    "roll call", f"{who} was stopped. See its output.", is_consequence=True
                )
            if self._deadline.elapsed() >= self._closing_time:
                self._has_timed_out = True
                return self._absence()
            self._update_status()
            if len(self.roster.present) + len(self.roster.ready) > progress:
                pause = 0.001
            else:
                self.stop.wait(pause)
                pause = min(pause * 1.2, 0.02)

    def _arrivals(self) -> Iterator[tuple[int, CheckIn]]:
        news = {ticket: wire.decode(data, CheckIn) for ticket, data in self._check_ins.news()}
        waiting, self._newcomers = self._newcomers, {}
        for ticket, arrival in (news | waiting).items():
            if arrival is None or arrival.rank >= arrival.world_size:
                continue
            if self._is_of_another_job(arrival):
                job = another_job(self._master.launch_id, self._master.place)
                self._answer(
                    {ticket: Fault("port", f"The port is held by {job}. Set MASTER_PORT.")}
                )
            elif not arrival.last_round and self._is_held(arrival.rank):
                self._newcomers[ticket] = arrival  # until the holder comes or dies
            else:
                yield ticket, arrival

    def _is_of_another_job(self, arrival: CheckIn) -> bool:
        """Ranks that have met here before know each other by that round."""
        if self._master.excludes(arrival):
            return True
        if arrival.last_round or not self._master.last_round:
            return arrival.last_round != self._master.last_round
        holder = self.roster.present.get(arrival.rank)
        if arrival.world_size == self.roster.size:
            return holder is not None and bool(holder.last_round)
        return any(map(self._is_held, set(range(self.roster.size)) - {self._master.rank}))

    def _read_check_ins(self) -> Fault | None:
        fault = None
        for ticket, arrival in self._arrivals():
            self._tickets[ticket] = arrival
            found = self.roster.add(arrival)
            fault = fault or found
            # The roll call closes when the first rank runs out of time, so that it hears why.
            its_end = self._deadline.elapsed() + arrival.milliseconds_left / 1000
            self._closing_time = min(self._closing_time, its_end)
        if not (fault or self._admitted) and len(self.roster.present) == self.roster.size:
            self._admit()
        return fault

    def _admit(self) -> None:
        self._admitted = True
        # Confirming is a step of its own, so that the rank that came last has its time too.
        step = min(entry.milliseconds_a_step for entry in self._tickets.values()) / 1000
        confirmed_by = self._deadline.elapsed() + max(step, _TIME_TO_CONFIRM)
        self._closing_time = max(self._closing_time, confirmed_by)
        admissions = self.roster.admissions(self._nonce)
        self._answer({ticket: admissions[entry.rank] for ticket, entry in self._tickets.items()})
        self._set({protocol.holder_key(entry.rank): entry for entry in self._tickets.values()})

    def _read_confirmations(self) -> Fault | None:
        for _, data in self._confirmations.news() if self._admitted else ():
            readiness = wire.decode(data, Readiness)
            if readiness is None or readiness.rank not in self.roster.present:
                continue
            if fault := self.roster.add_ready(readiness):
                return fault
        return None

    def _absence(self) -> Fault:
        hint = "" if self._admitted else self._hint
        if claimed := [entry.rank for entry in self._newcomers.values()]:
            hint += (
                f" New processes claim {name_ranks(claimed)}, but those of the last init() still "
                "run. End those, or use another port."
            )
        return Fault(
            "roll call",
            f"Gave up after {self._deadline.elapsed():.0f} s at {self._where}. Missing: "
            f"{self.roster.missing()}.{hint} Look at their "
            "output: they may have crashed, never started, or have another MASTER_ADDR or "
            "MASTER_PORT. If they are only slow, raise MLENV_RENDEZVOUS_TIMEOUT; if they do not "
            "use mlenv, set MLENV_ROLL_CALL=0.",
        )

    def _spread(self, fault: Fault) -> None:
        """Tell those who wait and those who come soon, and stay until they have heard."""
        unanswered = [
            s for s, e in self._tickets.items() if self.roster.present.get(e.rank) is not e
        ]
        self._answer(dict.fromkeys(unanswered if self._admitted else self._tickets, fault))
        told = {(entry.machine, entry.host, entry.pid) for entry in self._tickets.values()}
        expected = max((entry.world_size for entry in self._tickets.values()), default=0)
        latest = self._deadline.elapsed()
        linger_until = min(latest + LINGER, self._closing_time)
        while True:
            # One that comes just too late is left waiting, for a master that tries again.
            for ticket, arrival in () if self._has_timed_out else self._arrivals():
                # One that was told and is back has called init() again, for the next round.
                if (process := (arrival.machine, arrival.host, arrival.pid)) not in told:
                    told.add(process)
                    self._answer({ticket: fault})
                    latest = self._deadline.elapsed()
            now = self._deadline.elapsed()
            heard = self._store.add(protocol.HEARD, 0) - self._heard_before
            all_came = len(told) >= expected or now >= linger_until or self.stop.is_set()
            if all_came and (heard >= len(told) or now >= latest + _TIME_TO_HEAR):
                return
            time.sleep(0.01)

    def _update_status(self) -> None:
        if self._deadline.elapsed() - self._status_time >= 0.25:
            self._status, self._status_time = self.roster.missing(), self._deadline.elapsed()
            self._post_notice(is_open=True)

    def _post_notice(self, *, is_open: bool) -> None:
        master = self._master
        notice = protocol.Notice(
            master.launch_id, master.is_whole_launch, master.place, is_open, self._status
        )
        self._set({protocol.NOTICE: notice})

    def _answer(self, answers: Mapping[int, wire.Message]) -> None:
        self._set({CHECK_INS.answer(ticket): answer for ticket, answer in answers.items()})

    def _set(self, messages: Mapping[str, wire.Message]) -> None:
        keys = list(messages)
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            texts = [wire.encode(messages[key]) for key in batch]
            self._store.multi_set(batch, texts)  # type: ignore[attr-defined]  # not in the stubs
