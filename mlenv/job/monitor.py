"""Each rank's thread. It answers whatever the program does, and never calls the store.

It carries the agreement to stop, and beside it several `Part`s. A part that fails is turned off
alone, so ranks still stop together whatever the watch meets in a program.
"""

from __future__ import annotations

import functools
import os
import random
import selectors
from collections.abc import Callable
from dataclasses import replace

from mlenv.core.log import debug
from mlenv.core.threads import HiddenThread, new_lock
from mlenv.errors import is_failed_collective
from mlenv.job import messages
from mlenv.job.channels import TICK, Uplink
from mlenv.job.coordinator import Coordinator
from mlenv.job.limit_exit import exit_at_limit
from mlenv.job.lingering import Lingerer
from mlenv.job.link import StopSignal
from mlenv.job.links import Links
from mlenv.job.locator import Locator
from mlenv.job.long_waits import Waiter
from mlenv.job.messages import Answer, Goodbye, Inquiry, Survey, SurveyAnswer, ToRank
from mlenv.job.parts import Part
from mlenv.job.recorder import time_to_read
from mlenv.job.status import State, Status
from mlenv.job.status_socket import Address, StatusServer
from mlenv.job.stop_agreement import Agreement
from mlenv.job.stop_requests import requests
from mlenv.job.watch import Watch
from mlenv.job.watched import Watched
from mlenv.runtime.options import Limits

_TIME_TO_END = 2.0
_TIME_FOR_STATUS = 1.0


class Monitor:
    """Serves one default group in one rank, from now until `close()`.

    Args:
        links: They may still be in the making.
        watched: The rank.
        limits: When to report, and when to exit.
        on_tick: Is called in the monitor's thread, about four times a second.
    """

    def __init__(
        self,
        links: Links,
        watched: Watched,
        limits: Limits,
        on_tick: Callable[[], object] | None = None,
    ) -> None:
        self.is_linked = links.is_complete  # so the ranks can agree on stops and long waits
        self._on_tick = on_tick
        self._uplink = Uplink(links)
        self._selector = selectors.DefaultSelector()
        self._stop_signal = StopSignal()
        self._closing = new_lock()  # is taken once, and for good
        self._lingerer: Lingerer | None = None

        self.waiter = Waiter(self._uplink, links.masters_pid, watched.timeout)
        self.agreement = Agreement(self._uplink)
        self.locator = Locator(watched, self._uplink, self.waiter, self.agreement)
        self.watch = Watch(self.locator, limits, self._uplink)
        self._server = StatusServer(self._selector, self._own_status, self._pass_on_survey)
        self._watching = Part("stall watch", "this rank no longer reports where it is")
        self._watching.is_on = watched.is_sampled
        self._waiting = Part("check on rank 0", "a rank 0 that holds the GIL is taken for stopped")
        self._polling = Part("check for requests", "time_left and workers no longer ask to stop")

        self._take_new_links()
        member = links.member
        self._server.listen(
            Address.of(member.world, member.rank, member.size, os.getpid(), watched.job_id)
        )
        self._coordinator = (
            Coordinator(links, functools.partial(self._status, may_read=True))
            if links.may_have_peers
            else None
        )
        loss = "this rank is no longer watched, and no longer stops with the others"
        self._thread = HiddenThread("monitor", self._run, loss, self._give_up)

    @property
    def is_closed(self) -> bool:
        return self._closing.locked()

    def report_failure(self, error: BaseException | None) -> None:
        """Have the rank at fault named, if `error` is that of a collective."""
        if error is not None and is_failed_collective(error) and self._thread.is_alive():
            self._watching.run(self.watch.report_failure, error)

    def close(self, error: BaseException | None) -> None:
        """Tell the coordinators how this rank has gone, and end its threads. The links stay."""
        is_first = self._closing.acquire(blocking=False)
        self._stop_signal.send()
        self._thread.join(_TIME_TO_END)
        if not is_first:
            return
        debug("rank %d is no longer watched", self._uplink.member.rank)
        self._uplink.take_new_links()
        self._lingerer = Lingerer(self._uplink)
        status = self._last_status(error)
        self._say_goodbye(status)
        if self._coordinator:
            self._coordinator.close(status)

    def may_others_work(self) -> bool:
        """After `close()`, tell whether the job may still be going on without this rank."""
        if self._lingerer is None or not self.is_linked:
            return True
        return self._lingerer.may_others_work()

    # What the watch says, or else the little that is known without it

    def glance(self) -> Status:
        """Return where the rank is, without reading the recorder. Any thread may call this."""
        status = self._watching.run(self.locator.status, may_read=False)
        return status or self.locator.bare_status()

    def _own_status(self) -> Status:
        """Return the same for those who ask, and would not wait for a large recorder."""
        return self._status(may_read=time_to_read() <= _TIME_FOR_STATUS)

    def _status(self, *, may_read: bool) -> Status:
        status = self._watching.run(self.watch.status, may_read=may_read)
        return status or self.locator.bare_status()

    def _last_status(self, error: BaseException | None) -> Status:
        state = State.FAILED if error else State.LEFT
        bare = replace(self.locator.bare_status(), state=state, where="")
        return self._watching.run(self.watch.last_status, error) or bare

    def _answer(self, inquiry: Inquiry) -> Answer:
        answer = self._watching.run(self.watch.answer, inquiry)
        return answer or Answer(inquiry.number, self.locator.bare_status())

    def _say_goodbye(self, status: Status) -> None:
        for rank, link in self._uplink.links.items():
            link.send(Goodbye(status))
            self._uplink.gone.setdefault(rank, status)

    def _give_up(self) -> None:
        bare = self.locator.bare_status()
        detail = "has lost its monitor thread"
        self._say_goodbye(replace(bare, state=State.FAILED, where="", detail=detail))

    # The thread

    def _run(self) -> None:
        clock = self._uplink.clock
        jitter = random.Random()  # or the samples could keep time with the steps
        next_tick = 0.0
        try:
            self._selector.register(self._stop_signal.socket, selectors.EVENT_READ)
            while not self.is_closed:
                ready = self._selector.select(max(0.0, next_tick - clock.now))
                clock.advance()
                if clock.now >= next_tick:
                    next_tick = clock.now + TICK * jitter.uniform(0.8, 1.2)
                    self._tick()
                for key, _ in ready:
                    if key.data is not None and not self.is_closed:
                        key.data()
        finally:
            self._server.close()
            self._selector.close()
            self._stop_signal.socket.close()

    def _tick(self) -> None:
        if self._on_tick is not None:
            self._on_tick()
        if self.is_closed:
            return
        self._take_new_links()
        if self.is_linked:
            self._polling.run(requests.poll)
            self.agreement.send_request()
        self._waiting.run(self.waiter.tick)
        self._watching.run(self.watch.tick)

    def _take_new_links(self) -> None:
        for rank in self._uplink.take_new_links():
            read = functools.partial(self._read, rank)
            self._selector.register(self._uplink.links[rank].socket, selectors.EVENT_READ, read)

    def _read(self, coordinator: int) -> None:
        link = self._uplink.links[coordinator]
        received = link.receive()
        if received is None:
            received = [Goodbye(Status(coordinator, state=State.FAILED))]
        for message in received:
            self._hear(coordinator, message)
        if coordinator in self._uplink.gone:
            self._selector.unregister(link.socket)

    def _hear(self, coordinator: int, message: ToRank) -> None:
        match message:
            case Goodbye():
                self._uplink.gone[coordinator] = message.status
                self.waiter.announce()
                self.watch.try_next_coordinator()
            case Inquiry():
                self._uplink.send(self._answer(message), coordinator)
            case messages.Settled():
                self.watch.settle(message)
            case messages.Exit():
                # Also without a watch, to go with the others.
                exit_at_limit(message, self._uplink.member.rank)
            case messages.SurveyQuestion():
                self._uplink.send(SurveyAnswer(message.asker, self._own_status()), coordinator)
            case SurveyAnswer():
                self._server.tell(message.status)
            case messages.Pause() | messages.Resume() | messages.StopAfter():
                self.agreement.hear(coordinator, message)
            case messages.Ping():
                self._uplink.send(message, coordinator)
            case messages.Alive() | messages.Release():
                self.waiter.hear(message)
            case messages.Activity():
                pass  # only a `Lingerer` asks for it

    def _pass_on_survey(self, survey: Survey) -> None:
        coordinators = self._uplink.coordinators
        position = 1 if survey.through_backup else 0
        if position < len(coordinators):
            self._uplink.send(survey, coordinators[position])
        elif not self._uplink.links:
            for rank in range(self._uplink.member.size):
                self._server.tell(Status(rank, state=State.UNREACHED))
