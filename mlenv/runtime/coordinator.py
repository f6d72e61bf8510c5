"""The thread that decides for all ranks: on stalls, on where to stop, and on long waits."""

from __future__ import annotations

import dataclasses
import selectors

from mlenv.core.threads import say, start_thread
from mlenv.rendezvous.links import Links
from mlenv.runtime import messages, stall_report
from mlenv.runtime.channels import TICK, Downlinks
from mlenv.runtime.long_waits import Releases
from mlenv.runtime.messages import Alarm, FromRank, Inquiry, Reported, Status
from mlenv.runtime.stop_agreement import Decisions
from mlenv.runtime.watch import time_to_answer

_TIME_TO_END = 2.0


class Coordinator:
    """It ends when its own rank has said that it leaves."""

    def __init__(self, links: Links) -> None:
        self._ranks = ranks = Downlinks(links)
        self._stalls, self._stops, self._waits = Inquiries(ranks), Decisions(ranks), Releases(ranks)
        loss = "this rank no longer reports stalls or agrees on stops for the others"
        self._thread = start_thread("coordinator", self._run, loss, self._give_up)

    def close(self) -> None:
        self._thread.join(_TIME_TO_END)

    def _give_up(self) -> None:
        own = self._ranks.last_known(self._ranks.rank)
        self._ranks.broadcast(dataclasses.replace(own, state="left", inquiry=self._ranks.size))

    def _run(self) -> None:
        ranks = self._ranks
        with selectors.DefaultSelector() as selector:
            for rank, link in ranks.links.items():
                selector.register(link.socket, selectors.EVENT_READ, rank)
            while ranks.rank not in ranks.gone:
                for key, _ in selector.select(TICK):
                    received = ranks.links[key.data].receive()
                    if received is None:
                        received = [dataclasses.replace(ranks.last_known(key.data), state="failed")]
                    for message in received:
                        self._hear(key.data, message)
                    if key.data in ranks.gone:
                        selector.unregister(key.fileobj)
                ranks.clock.advance()
                for part in (self._stalls, self._stops, self._waits):
                    part.tick()
        ranks.broadcast(dataclasses.replace(ranks.gone[ranks.rank], inquiry=ranks.size))

    def _hear(self, rank: int, message: FromRank) -> None:
        ranks = self._ranks
        match message:
            case Status(is_gone=True):
                ranks.gone[rank] = message
            case Status() if message.inquiry < ranks.size:
                ranks.send(message.inquiry, message)
            case messages.Survey():
                for other in ranks.links:
                    ranks.send(rank, dataclasses.replace(ranks.last_known(other), inquiry=rank))
                ranks.broadcast(Inquiry(rank))
            case Status() | Alarm() | messages.Recovered():
                self._stalls.hear(rank, message)
            case messages.StopRequest() | messages.Reached():
                self._stops.hear(rank, message)
            case _:
                self._waits.hear(rank, message)


class Inquiries:
    """Asks every rank where it is, and prints one report for all the alarms of a stall."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._alarms: dict[int, Alarm] = {}  # by rank; these await the open inquiry
        self._answers: dict[int, Status] = {}
        self._inquiry, self._asked_at = Inquiry(ranks.size), 0.0
        self._quiet_until = 0.0
        self._has_reported_failure = False

    def hear(self, rank: int, message: Status | Alarm | messages.Recovered) -> None:
        ranks = self._ranks
        if isinstance(message, Status):
            if message.inquiry == self._inquiry.id:
                self._answers[rank] = message
        elif not isinstance(message, Alarm):
            self._quiet_until = 0.0
        elif self._alarms:
            self._alarms[rank] = message
            ranks.send(rank, self._inquiry)  # again, since it may have failed meanwhile
        elif self._is_news(message):
            number, self._asked_at = self._inquiry.id + 1, ranks.clock.now
            self._alarms, self._answers = {rank: message}, {}
            self._inquiry = Inquiry(
                number, message.backend, message.group, message.number, message.has_failed
            )
            ranks.broadcast(self._inquiry)
        else:
            ranks.send(rank, Reported())

    def _is_news(self, alarm: Alarm) -> bool:
        if alarm.has_failed:
            return not self._has_reported_failure
        return alarm.is_past_limit or self._ranks.clock.now >= self._quiet_until

    def tick(self) -> None:
        ranks = self._ranks
        if not self._alarms:
            return
        is_complete = len(self._answers.keys() | ranks.gone.keys()) == ranks.size
        if self._inquiry.has_failed and not ranks.gone:
            is_complete = False  # others may be about to fail with the same timeout
        is_overdue = ranks.clock.now >= self._asked_at + time_to_answer(ranks.size)
        if not (is_complete or is_overdue or ranks.rank in ranks.gone):
            return
        if cause := self._report():
            ranks.broadcast(Reported(cause))
        for rank in self._alarms:
            ranks.send(rank, Reported())
        self._alarms = {}

    def _report(self) -> str:
        """Print the report, unless the stall has passed meanwhile. Return a cause to exit for."""
        ranks = self._ranks
        statuses = {rank: ranks.last_known(rank) for rank in ranks.links} | self._answers
        stalled = [
            rank for rank, each in self._alarms.items() if statuses[rank].waited >= each.waited
        ]
        if not stalled:
            return ""
        sender = max(stalled, key=lambda rank: self._alarms[rank].is_past_limit)
        alarm = self._alarms[sender]
        cause, text = stall_report.report(alarm, sender, statuses)
        say(text)
        self._has_reported_failure |= alarm.has_failed
        # The rank that has waited longest is next heard when that time has doubled.
        self._quiet_until = self._asked_at + 0.6 * max(each.waited for each in statuses.values())
        return cause if alarm.is_past_limit else ""
