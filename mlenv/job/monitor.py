"""The threads of a running job. They answer whatever the program does, and never call the store.

Each thread carries the agreement to stop, and beside it several `Part`s. A part that fails is
turned off alone, so ranks still stop together whatever the watch meets in a program.
"""

from __future__ import annotations

import contextlib
import functools
import random
import selectors
import socket
from collections.abc import Callable
from dataclasses import replace

from mlenv.core.threads import start_thread
from mlenv.errors import is_failed_collective
from mlenv.job import messages, status_socket
from mlenv.job.lingering import Activities, Lingerer
from mlenv.job.link import Link, keep_from_children
from mlenv.job.links import Links
from mlenv.job.long_waits import Releases, Waiter
from mlenv.job.messages import TICK, Downlinks, FromRank, Status, Survey, ToRank, Uplink
from mlenv.job.parts import Part
from mlenv.job.stall_report import Inquiries
from mlenv.job.stop_requests import Agreement, Decisions, requests
from mlenv.job.watch import Watch, Watched
from mlenv.runtime.options import StallTimes

_TIME_TO_END = 2.0


class Monitor:
    def __init__(self, watched: Watched, links: Links, times: StallTimes, timeout: float) -> None:
        self.is_linked = links.is_complete
        self._size = watched.world_size
        self._uplink = uplink = Uplink(links)
        self.waiter = Waiter(uplink, links.masters_pid, timeout)
        self.agreement = Agreement(uplink)
        self.watch = Watch(watched, times, uplink, self.waiter, self.agreement)
        self._watching = Part("stall watch", "this rank no longer reports where it is")
        self._serving = Part("status socket", "mlenv status no longer reaches this rank")
        self._waiting = Part("check on rank 0", "a rank 0 that holds the GIL is taken for stopped")
        self._polling = Part("check for requests", "time_left and workers no longer ask to stop")
        self._coordinator = (
            Coordinator(links, self._own_status) if links.peers and self.is_linked else None
        )
        self._listener = status_socket.listen(links.member, watched.job)
        self._askers: list[Link[Status, Survey]] = []
        self._bell, self._ringer = map(keep_from_children, socket.socketpair())
        self._selector = selectors.DefaultSelector()
        self._is_ending = False
        self._lingerer: Lingerer | None = None
        loss = "this rank is no longer watched, and no longer stops with the others"
        self._thread = start_thread("monitor", self._run, loss, self._give_up)

    def close(self, error: BaseException | None) -> None:
        try:
            if error is not None and is_failed_collective(error) and self._thread.is_alive():
                self._watching.run(self.watch.report_failure, error)
        finally:
            self._is_ending = True
            self._ringer.close()
            self._thread.join(_TIME_TO_END)
            self._lingerer = Lingerer(self._uplink)
            self._leave(self._last_status(error))
            if self._coordinator:
                self._coordinator.close()

    def may_others_work(self) -> bool:
        """After `close()`, tell whether the job may still be going on without this rank."""
        return self._lingerer is None or self._lingerer.may_others_work()

    def _own_status(self) -> Status:
        return self._watching.run(self.watch.status) or self.watch.bare_status()

    def _last_status(self, error: BaseException | None) -> Status:
        if status := self._watching.run(self.watch.last_status, error):
            return status
        return replace(self.watch.bare_status(), state="failed" if error else "left")

    def _answer(self, inquiry: messages.Inquiry) -> Status:
        status = self._watching.run(self.watch.answer, inquiry)
        return status or replace(self.watch.bare_status(), inquiry=inquiry.id)

    def _leave(self, status: Status) -> None:
        for rank, link in self._uplink.links.items():
            link.send(status)
            self._uplink.gone.setdefault(rank, status)

    def _give_up(self) -> None:
        hello, detail = self._uplink.hello, "has lost its monitor thread"
        self._leave(Status(hello.rank, hello.host, hello.pid, "failed", detail=detail))

    def _run(self) -> None:
        clock, selector, due = self._uplink.clock, self._selector, 0.0
        jitter = random.Random()  # or the samples could keep time with the steps
        with contextlib.ExitStack() as stack:
            stack.enter_context(selector)
            selector.register(stack.enter_context(self._bell), selectors.EVENT_READ, bool)
            if self._listener:
                stack.enter_context(self._listener)
                selector.register(self._listener, selectors.EVENT_READ, self._accept)
            for rank, link in self._uplink.links.items():
                read = functools.partial(self._read_coordinator, rank)
                selector.register(link.socket, selectors.EVENT_READ, read)
            while not self._is_ending:
                ready = selector.select(max(0.0, due - clock.now))
                clock.advance()
                if clock.now >= due:
                    due = clock.now + TICK * jitter.uniform(0.8, 1.2)
                    self._tick()
                for key, _ in ready:
                    key.data()
        for asker in self._askers:
            asker.socket.close()

    def _tick(self) -> None:
        if self.is_linked:
            self._polling.run(requests.poll)
            self.agreement.send_request()
        self._waiting.run(self.waiter.tick)
        self._watching.run(self.watch.tick)

    def _read_coordinator(self, rank: int) -> None:
        link = self._uplink.links[rank]
        received = link.receive()
        if received is None:
            received = [Status(rank, "", 0, "failed", inquiry=self._size)]
        for message in received:
            self._hear(rank, message)
        if rank in self._uplink.gone:
            self._selector.unregister(link.socket)

    def _hear(self, coordinator: int, message: ToRank) -> None:
        match message:
            case Status() if message.inquiry < self._size:
                for asker in self._askers:
                    asker.send(message)
            case Status():  # the coordinator's last
                self._uplink.gone[coordinator] = message
                self.waiter.announce()
                self.watch.try_next_coordinator()
            case messages.Inquiry():
                self._uplink.send(self._answer(message), coordinator)
            case messages.Reported():
                self.watch.hear(message)  # also without a watch, to exit with the others
            case messages.Ping():
                self._uplink.send(message, coordinator)
            case messages.Alive() | messages.Release():
                self.waiter.hear(message)
            case messages.Activity():
                pass  # only a `Lingerer` asks for it
            case _:
                self.agreement.hear(coordinator, message)

    def _accept(self) -> None:
        assert self._listener is not None
        connection = self._serving.run(status_socket.accept, self._listener)
        if not self._serving.is_on:
            self._selector.unregister(self._listener)
        elif connection:
            asker = Link[Status, Survey](connection, [Survey])
            self._askers.append(asker)
            read = functools.partial(self._read_asker, asker)
            self._selector.register(connection, selectors.EVENT_READ, read)
            asker.send(self._own_status())

    def _read_asker(self, asker: Link[Status, Survey]) -> None:
        if (surveys := asker.receive()) is None:
            self._askers.remove(asker)
            self._selector.unregister(asker.socket)
            asker.socket.close()
        for survey in surveys or ():
            for rank in self._uplink.coordinators[survey.through_deputy :][:1]:
                self._uplink.send(survey, rank)


class Coordinator:
    """Decides for all ranks on stalls, stops and long waits, until its own rank has left."""

    def __init__(self, links: Links, own_status: Callable[[], Status]) -> None:
        self._ranks = ranks = Downlinks(links)
        self._activities = Activities(ranks, own_status)
        self._stalls, self._stops, self._waits = Inquiries(ranks), Decisions(ranks), Releases(ranks)
        self._reporting = Part("stall report", "this rank no longer reports for the others")
        self._releasing = Part(
            "release from long waits", "master_first() is bound by the timeout", self._waits.give_up
        )
        self._answering = Part("answer to ranks that leave", "they may wait for longer")
        loss = "this rank no longer reports stalls or agrees on stops for the others"
        self._thread = start_thread("coordinator", self._run, loss, self._give_up)

    def close(self) -> None:
        self._thread.join(_TIME_TO_END)

    def _give_up(self) -> None:
        own = self._ranks.last_known(self._ranks.rank)
        self._say_goodbye(replace(own, state="left"))

    def _run(self) -> None:
        ranks = self._ranks
        with selectors.DefaultSelector() as selector:
            for rank, link in ranks.links.items():
                selector.register(link.socket, selectors.EVENT_READ, rank)
            while ranks.rank not in ranks.gone:
                for key, _ in selector.select(TICK):
                    rank = key.data
                    received = ranks.links[rank].receive()
                    if received is None:
                        ranks.gone.setdefault(rank, replace(ranks.last_known(rank), state="failed"))
                        selector.unregister(key.fileobj)
                    for message in received or ():
                        self._hear(rank, message)
                ranks.clock.advance()
                self._stops.tick()
                self._reporting.run(self._stalls.tick)
                self._releasing.run(self._waits.tick)
                self._answering.run(self._activities.tick)
        self._say_goodbye(ranks.gone[ranks.rank])

    def _say_goodbye(self, own: Status) -> None:
        """Tell every rank that this coordinator has gone, also those that linger."""
        for link in self._ranks.links.values():
            link.send(replace(own, inquiry=self._ranks.size))

    def _hear(self, rank: int, message: FromRank) -> None:
        ranks = self._ranks
        match message:
            case messages.Lingering():
                self._answering.run(self._activities.hear, rank)
            case _ if rank in ranks.gone:
                pass
            case Status(is_gone=True):
                ranks.gone[rank] = message
            case Status() if message.inquiry < ranks.size:
                ranks.send(message.inquiry, message)
            case messages.Survey():
                for other in ranks.links:
                    ranks.send(rank, replace(ranks.last_known(other), inquiry=rank))
                ranks.broadcast(messages.Inquiry(rank))
            case Status() | messages.Alarm() | messages.Recovered():
                self._reporting.run(self._stalls.hear, rank, message)
            case messages.StopRequest() | messages.Reached():
                self._stops.hear(rank, message)
            case _:
                self._releasing.run(self._waits.hear, rank, message)
