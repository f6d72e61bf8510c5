"""The master's part of the roll call: a thread that reads every rank's messages, and answers."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from mlenv.core import wire
from mlenv.core.log import debug
from mlenv.core.threads import start_thread
from mlenv.core.waiting import Deadline
from mlenv.core.wording import name_ranks
from mlenv.rendezvous import protocol
from mlenv.rendezvous.membership import Standing, standing_of
from mlenv.rendezvous.protocol import (
    CHECK_INS,
    Again,
    CheckIn,
    Fault,
    Notice,
    Readiness,
    Withdrawal,
)
from mlenv.rendezvous.roster import Roster, another_job
from mlenv.rendezvous.store_queue import BATCH, QueueReader

if TYPE_CHECKING:
    from torch.distributed import Store

# After a certain fault the store stays up this long for ranks that are still starting, so that
# they learn the cause and do not wait for a master that has gone.
LINGER = 3.0
_TIME_TO_HEAR = 0.5  # for a rank to read the fault that it was sent
_LEAST_TIME_TO_CONFIRM = 0.5
_TIME_BETWEEN_NOTICES = 0.25
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02
_MOST_SENT_BACK = 1_000_000  # since anybody can raise the counter

_Process = tuple[str, str, int]  # its machine, host and pid


class Collector:
    """Takes one roll call, as `protocol.py` describes it, in a thread of the master's process.

    Args:
        store: The server, or a client that nothing else uses.
        roster: An empty one, which it fills.
        deadline: The master's. Times in this class are seconds since that began.
        where: The endpoint, as errors name it.
        hint: Another reason why ranks may be missing, if one is known.
        is_alive: Tells whether a rank's process of the last roll call still lives.
    """

    thread: threading.Thread  # from `start()` on

    def __init__(
        self,
        store: Store,
        roster: Roster,
        deadline: Deadline,
        *,
        where: str,
        hint: str = "",
        is_alive: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.roster = roster
        self.stop = threading.Event()
        self.fault: Fault | None = None  # with which the roll call has ended
        self._store = store
        self._master = roster.master
        self._deadline = deadline
        self._where = where
        self._hint = hint
        self._is_alive = is_alive
        self._nonce = os.urandom(8).hex()

        # Check-ins, by their number in the queue.
        self._ours: dict[int, CheckIn] = {}
        self._undecided: dict[int, CheckIn] = {}
        self._has_admitted = False
        self._closing_time = deadline.seconds
        self._has_timed_out = False
        self._status = ""
        self._status_time = 0.0

        earlier = CHECK_INS.length(store)
        self._heard_before = store.add(protocol.HEARD, 0)
        self._check_ins = QueueReader(store, CHECK_INS, earlier)
        self._confirmations = QueueReader(store, protocol.confirmations(self._nonce))
        self._post_notice(is_open=True)
        self._send_back(earlier)

    def _send_back(self, earlier: int) -> None:
        """Have whoever waits since before this roll call check in again, which shows that it lives.

        Those from before the last roll call were sent back by that one.
        """
        done = max(self._store.add(protocol.EARLIER_CHECK_INS, 0), earlier - _MOST_SENT_BACK)
        self._store.add(protocol.EARLIER_CHECK_INS, earlier - done)
        self._answer(dict.fromkeys(range(done + 1, earlier + 1), Again()))

    def start(self) -> None:
        self.thread = start_thread("collector", self._run, "the roll call ends", self._after_crash)

    def someone_awaits_next_roll_call(self) -> bool:
        """Tell, once the thread has ended, whether a rank has checked in since."""
        return self._check_ins.is_behind()

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone, as each rank will notice
            self._conclude(self._take_roll())

    def _after_crash(self) -> None:
        who = f"Rank {self._master.rank} on {self._master.place}"
        with contextlib.suppress(RuntimeError):
            self._conclude(Fault("roll call", f"{who} cannot take the roll. See its output."))

    # Taking the roll

    def _take_roll(self) -> Fault | None:
        """Read messages until every rank is ready, or return why they never will be."""
        pause = _SHORTEST_PAUSE
        while True:
            count_before = self._message_count()
            if fault := self._read_check_ins():
                return fault
            if self.roster.is_complete and not self._has_admitted:
                self._admit()
            if fault := self._read_confirmations():
                return fault
            if self.roster.is_ready:
                return None
            if self.stop.is_set():
                return self._stopped()
            if self._deadline.elapsed() >= self._closing_time:
                self._has_timed_out = True
                return self._absence()

            self._update_status()
            if self._message_count() > count_before:
                pause = _SHORTEST_PAUSE
            else:
                self.stop.wait(pause)
                pause = min(pause * 1.2, _LONGEST_PAUSE)

    def _message_count(self) -> int:
        return len(self.roster.present) + len(self.roster.ready)

    def _arrivals(self) -> Iterator[tuple[int, CheckIn]]:
        """Yield the new check-ins of this job, with their numbers. Turn other jobs' away.

        Each is judged only when its turn comes, by the roster as it then stands.
        """
        candidates = {}
        for number, data in self._check_ins.read().items():
            arrival = wire.decode(data, CheckIn)
            if arrival is not None and arrival.rank < arrival.world_size:
                candidates[number] = arrival
        candidates |= self._undecided
        self._undecided = {}

        for number, arrival in candidates.items():
            match standing_of(arrival, self.roster, self._is_alive):
                case Standing.OURS:
                    yield number, arrival
                case Standing.UNDECIDED:
                    self._undecided[number] = arrival
                case Standing.OTHER_JOB:
                    debug("roll call: turning away %s, of another job", arrival.place)
                    job = another_job(self._master.launch_id, self._master.place)
                    fault = Fault("port", f"The port is held by {job}. Set MASTER_PORT.")
                    self._answer({number: fault})

    def _read_check_ins(self) -> Fault | None:
        """Return the first fault. Those after it are still entered, so that they hear of it."""
        faults = []
        for number, arrival in self._arrivals():
            debug("roll call: rank %d has checked in from %s", arrival.rank, arrival.place)
            self._ours[number] = arrival
            if fault := self.roster.add(arrival):
                faults.append(fault)
            # The roll call closes when the first rank runs out of time, so that it hears why.
            its_end = self._deadline.elapsed() + arrival.milliseconds_left / 1000
            self._closing_time = min(self._closing_time, its_end)
        return faults[0] if faults else None

    def _admit(self) -> None:
        debug("roll call: admitting all %d ranks", self.roster.size)
        self._has_admitted = True
        # Confirming is a step of its own, so that the rank that came last has its time too.
        timeout = min(entry.timeout for entry in self._ours.values())
        confirmed_by = self._deadline.elapsed() + max(timeout, _LEAST_TIME_TO_CONFIRM)
        self._closing_time = max(self._closing_time, confirmed_by)
        admissions = self.roster.admissions(self._nonce)
        self._answer({number: admissions[entry.rank] for number, entry in self._ours.items()})
        self._set({protocol.holder_key(entry.rank): entry for entry in self._ours.values()})

    def _read_confirmations(self) -> Fault | None:
        if not self._has_admitted:
            return None
        for data in self._confirmations.read().values():
            message = wire.decode(data, Readiness) or wire.decode(data, Withdrawal)
            if message is None or message.rank not in self.roster.present:
                continue
            if fault := self.roster.add_confirmation(message):
                return fault
        return None

    def _stopped(self) -> Fault:
        who = f"Rank {self._master.rank} on {self._master.place}, which takes the roll,"
        return Fault("roll call", f"{who} was stopped. See its output.", is_consequence=True)

    def _absence(self) -> Fault:
        hint = "" if self._has_admitted else self._hint
        if self._undecided:
            claimed = name_ranks(entry.rank for entry in self._undecided.values())
            hint += (
                f" New processes claim {claimed}, but those of the last init() still run. End "
                "those, or use another port."
            )
        return Fault(
            "roll call",
            f"Gave up after {self._deadline.elapsed():.0f} s at {self._where}. Missing: "
            f"{self.roster.missing()}.{hint} Look at their "
            "output: they may have crashed, never started, or have another MASTER_ADDR or "
            "MASTER_PORT. If they are only slow, raise MLENV_RENDEZVOUS_TIMEOUT; if they do not "
            "use mlenv, set MLENV_ROLL_CALL=0.",
        )

    # Telling the result

    def _conclude(self, fault: Fault | None) -> None:
        self.fault = fault
        verdict_key = protocol.verdict_key(self._nonce)
        if fault is None:
            debug("roll call: every rank is ready")
            self._post_notice(is_open=False)
            self._set({verdict_key: self.roster.go()})
            return

        # The message may quote a variable's value, so only its kind is logged.
        debug("roll call: the check %r has failed", fault.check)
        self._post_notice(is_open=True)
        self._set({verdict_key: fault})
        self._answer(dict.fromkeys(self._unanswered(), fault))
        self._linger(fault)
        self._post_notice(is_open=False)

    def _unanswered(self) -> list[int]:
        """Return the numbers of the check-ins that have had no admission."""
        if not self._has_admitted:
            return list(self._ours)
        present = self.roster.present
        return [number for number, each in self._ours.items() if present.get(each.rank) is not each]

    def _linger(self, fault: Fault) -> None:
        """Tell `fault` to the ranks that come soon, and stay until all have read it."""
        told = {_process_of(entry) for entry in self._ours.values()}
        expected = max((entry.world_size for entry in self._ours.values()), default=0)
        last_told = self._deadline.elapsed()
        linger_until = min(last_told + LINGER, self._closing_time)
        while True:
            # After a timeout, one that comes too late is left for a master that tries again.
            if not self._has_timed_out and self._tell_latecomers(fault, told):
                last_told = self._deadline.elapsed()
            now = self._deadline.elapsed()
            heard = self._store.add(protocol.HEARD, 0) - self._heard_before
            awaits_nobody = len(told) >= expected or now >= linger_until or self.stop.is_set()
            have_heard = heard >= len(told) or now >= last_told + _TIME_TO_HEAR
            if awaits_nobody and have_heard:
                return
            time.sleep(0.01)

    def _tell_latecomers(self, fault: Fault, told: set[_Process]) -> bool:
        """Answer each process that is not in `told`, and add it. Tell whether there was any."""
        count_before = len(told)
        for number, arrival in self._arrivals():
            # One that was told and is back has called init() again, for the next roll call.
            if _process_of(arrival) not in told:
                told.add(_process_of(arrival))
                self._answer({number: fault})
        return len(told) > count_before

    # Writing to the store

    def _update_status(self) -> None:
        now = self._deadline.elapsed()
        if now - self._status_time >= _TIME_BETWEEN_NOTICES:
            self._status = self.roster.missing()
            self._status_time = now
            self._post_notice(is_open=True)

    def _post_notice(self, *, is_open: bool) -> None:
        notice = Notice(
            launch_id=self._master.launch_id,
            is_whole_launch=self._master.is_whole_launch,
            master=self._master.place,
            is_open=is_open,
            status=self._status,
        )
        self._set({protocol.NOTICE: notice})

    def _answer(self, answers: Mapping[int, wire.Message]) -> None:
        self._set({CHECK_INS.answer_key(number): answer for number, answer in answers.items()})

    def _set(self, messages: Mapping[str, wire.Message]) -> None:
        keys = list(messages)
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            texts = [wire.encode(messages[key]) for key in batch]
            self._store.multi_set(batch, texts)  # type: ignore[attr-defined]  # not in the stubs


def _process_of(entry: CheckIn) -> _Process:
    return entry.machine, entry.host, entry.pid
