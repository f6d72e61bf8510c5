"""A stall names its rank: each rank's watch, and the leader's inquiry when one raises the alarm."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from typing import NamedTuple, NoReturn

from mlenv.runtime import locations, torch_private
from mlenv.runtime.messages import Alarm, Goodbye, Inquiry, Reported, Status
from mlenv.runtime.monitor import Coordinator, Monitor
from mlenv.runtime.session import Context
from mlenv.runtime.stall_report import report
from mlenv.runtime.torch_private import Collective, all_groups

EXIT_STATUS = 124  # as `timeout` has it
_TIME_TO_FLUSH = 0.5


class Limits(NamedTuple):
    warning: float  # infinite for none
    limit: float


def _time_to_answer(size: int) -> float:
    return 1.2 + size / 1000


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # not `sys.stderr`, whose lock a stuck thread may hold
        os.write(2, text.encode(errors="replace"))


class Watch:
    def __init__(self, monitor: Monitor, context: Context, limits: Limits) -> None:
        self._monitor, self._context, self._limits = monitor, context, limits
        self._is_on = min(limits) < math.inf
        self._began, self._thread = time.time(), threading.get_ident()
        self._counters = torch_private.counters()  # an earlier `init()` has left some
        self._due: dict[str, float] = {}  # when to look at a group whose counters stand still
        self._alarm: Alarm | None = None  # that awaits the leader's answer
        self._answer_by, self._is_answered = math.inf, threading.Event()
        self._failed_at: str | None = None

    def tick(self) -> None:
        now = time.monotonic()
        if self._alarm and (now >= self._answer_by or self._monitor.leaders_goodbye):
            self._report_without_leader(self._alarm)
        for key, counters in torch_private.counters().items() if self._is_on else ():
            if self._counters.get(key) != counters:
                self._counters[key], self._due[key] = counters, now + min(self._limits)
        if still := [key for key, due in self._due.items() if now >= due]:
            self._look_at(still)

    def _look_at(self, keys: list[str]) -> None:
        """The counters alone mislead when collectives finish out of order."""
        pending = [each for each in torch_private.collectives(self._began) if not each.is_finished]
        for key in keys:
            del self._due[key]
            if oldest := next((each for each in pending if each.counter == key), None):
                waited, (again, limit) = time.time() - oldest.began, self._limits
                while again <= waited:
                    again *= 2
                self._due[key] = time.monotonic() + max(0.1, min(again, limit) - waited)
                if waited >= min(self._limits):
                    self._raise_alarm(oldest, is_past_limit=waited >= limit)

    def _raise_alarm(self, collective: Collective, *, is_past_limit: bool = False) -> None:
        has_failed = self._failed_at is not None
        if self._alarm is None:
            self._answer_by = time.monotonic() + _time_to_answer(self._context.world_size)
        self._is_answered.clear()
        self._alarm = alarm = Alarm(collective.group, collective.number, has_failed, is_past_limit)
        self._monitor.send(alarm)

    def report_failure(self, error: BaseException) -> None:
        """Have the rank at fault named, before this one's end breaks the links."""
        if self._is_on and (collectives := torch_private.collectives(self._began)):
            self._failed_at = locations.of_error(error)
            self._raise_alarm(next((c for c in collectives if not c.is_finished), collectives[-1]))
            self._monitor.wake()
            self._is_answered.wait(3 * _time_to_answer(self._context.world_size))

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, Inquiry):
            self._answer_by = time.monotonic() + 2 * _time_to_answer(self._context.world_size)
            self._monitor.send(self._status(message))
        elif isinstance(message, Reported):
            self._settle(must_exit=message.must_exit)

    def _settle(self, *, must_exit: bool) -> None:
        if must_exit:
            _exit()
        self._alarm = None
        self._is_answered.set()

    def _status(self, inquiry: Inquiry) -> Status:
        collectives = torch_private.collectives(self._began)
        asked = (inquiry.group, inquiry.number)
        called = next((c for c in collectives if c.number and (c.group, c.number) == asked), None)
        pending = next((each for each in collectives if not each.is_finished), None)
        return Status(
            inquiry.id,
            self._failed_at or locations.of_thread(self._thread),
            " ".join(str(group.group_name) for group in reversed(all_groups())),
            called=called.name if called else "",
            shape=called.shape if called else "",
            pending=pending.name if pending else "",
            pending_group=pending.group if pending else "",
            pending_number=pending.number if pending else 0,
            milliseconds=max(0, int(1000 * (time.time() - pending.began))) if pending else 0,
        )

    def _report_without_leader(self, alarm: Alarm) -> None:
        """Nobody can agree on who speaks, so it is the group's second rank and the second node."""
        context, meeting = self._context, self._monitor.meeting
        position = next((g.rank() for g in all_groups() if g.group_name == alarm.group), 0)
        if position <= 1 or (context.node_rank, context.local_rank) == (1, 0):
            statuses = {context.rank: self._status(Inquiry(0, alarm.group, alarm.number))}
            absent = {meeting.leader: self._monitor.leaders_goodbye}
            text = report(
                alarm, context.rank, statuses, absent, {meeting.leader: meeting.leader_place}
            )
            _print(f"{text}  Without rank {meeting.leader}, the other ranks cannot be asked.\n")
        elif alarm.has_failed or alarm.is_past_limit:
            time.sleep(0.5)  # this rank's end would make the launcher end the one that speaks
        self._settle(must_exit=alarm.is_past_limit)


def _exit() -> NoReturn:
    """Nothing less interrupts a collective."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    with contextlib.suppress(RuntimeError):
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(_TIME_TO_FLUSH)
    os._exit(EXIT_STATUS)


class Inquiries:
    """Asks every rank where it is, and prints one report for all the alarms of a stall."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._alarms: dict[int, Alarm] = {}  # by rank; these await the open inquiry
        self._asked: tuple[int, Alarm]  # the first of them
        self._statuses: dict[int, Status] = {}
        self._id, self._closes_at = 0, math.inf
        self._quiet_until: dict[tuple[str, int], float] = {}  # by collective
        self._has_reported_failure = False

    def handle(self, rank: int, message: object) -> None:
        if isinstance(message, Status) and message.inquiry == self._id:
            self._statuses[rank] = message
        elif isinstance(message, Alarm) and not (self._alarms or self._is_news(message)):
            self._coordinator.send(rank, Reported())
        elif isinstance(message, Alarm):
            if not self._alarms:
                self._id, self._statuses = self._id + 1, {}
                self._closes_at = time.monotonic() + _time_to_answer(self._coordinator.size)
                self._coordinator.broadcast(Inquiry(self._id, message.group, message.number))
                self._asked = rank, message
            self._alarms[rank] = message
        elif isinstance(message, Goodbye) and rank == self._coordinator.meeting.leader:
            self._closes_at = 0  # the coordinator is about to end

    def _is_news(self, alarm: Alarm) -> bool:
        if alarm.has_failed:
            return not self._has_reported_failure
        quiet_until = self._quiet_until.get((alarm.group, alarm.number), 0)
        return alarm.is_past_limit or time.monotonic() >= quiet_until

    def tick(self) -> None:
        coordinator = self._coordinator
        if not self._alarms:
            return
        heard = len(self._statuses.keys() | coordinator.gone.keys())
        if heard < coordinator.size and time.monotonic() < self._closes_at:
            return
        must_exit = self._report()
        for rank in self._alarms:
            if not must_exit:
                coordinator.send(rank, Reported())
        if must_exit:
            coordinator.broadcast(Reported(must_exit=True))
        self._alarms = {}

    def _report(self) -> bool:
        """Print the report, unless the stall has passed meanwhile. Return whether to exit."""
        (sender, alarm), statuses = self._asked, self._statuses
        waits = {(s.pending_group, s.pending_number): s for s in statuses.values() if s.pending}
        if sender not in statuses or not (alarm.has_failed or (alarm.group, alarm.number) in waits):
            return False
        is_past_limit = any(each.is_past_limit for each in self._alarms.values())
        alarm = dataclasses.replace(alarm, is_past_limit=is_past_limit)
        places, gone = self._coordinator.meeting.places, self._coordinator.gone
        absent = {rank: gone.get(rank) for rank in places if rank not in statuses}
        _print(report(alarm, sender, statuses, absent, places))
        self._has_reported_failure |= alarm.has_failed
        # The rank that has waited longest is next heard when that time has doubled.
        asked_at = self._closes_at - _time_to_answer(self._coordinator.size)
        longest = max((status.milliseconds for status in statuses.values()), default=0) / 1000
        self._quiet_until = dict.fromkeys(waits, asked_at + 0.6 * longest)
        return is_past_limit
