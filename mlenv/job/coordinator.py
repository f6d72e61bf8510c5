"""The thread that decides for all ranks, on the master and on its backup."""

from __future__ import annotations

import selectors
from collections.abc import Callable
from dataclasses import replace

from mlenv.core.threads import HiddenThread
from mlenv.job import messages
from mlenv.job.channels import TICK, Downlinks
from mlenv.job.inquiries import Inquiries
from mlenv.job.lingering import LingerAnswers
from mlenv.job.link import StopSignal
from mlenv.job.links import Links
from mlenv.job.long_waits import Releases
from mlenv.job.messages import FromRank, Goodbye, SurveyAnswer, SurveyQuestion
from mlenv.job.parts import Part
from mlenv.job.status import State, Status
from mlenv.job.stop_agreement import Decisions

_TIME_TO_END = 2.0


class Coordinator:
    """Decides on stalls, stops and long waits, until its own rank has left."""

    def __init__(self, links: Links, own_status: Callable[[], Status]) -> None:
        self._ranks = Downlinks(links)
        self._inquiries = Inquiries(self._ranks)
        self._decisions = Decisions(self._ranks)
        self._releases = Releases(self._ranks)
        self._linger_answers = LingerAnswers(self._ranks, own_status)
        self._reporting = Part("stall report", "this rank no longer reports for the others")
        self._releasing = Part(
            "release from long waits",
            "master_first() is bound by the timeout",
            self._releases.give_up,
        )
        self._answering = Part("answer to ranks that leave", "they may wait for longer")
        self._stop_signal = StopSignal()
        self._last_status = Status(self._ranks.rank, state=State.LEFT)
        loss = "this rank no longer reports stalls or agrees on stops for the others"
        self._thread = HiddenThread("coordinator", self._run, loss, self._give_up)

    def close(self, last_status: Status) -> None:
        """Tell the ranks how this one has gone, and end the thread."""
        self._last_status = last_status
        self._stop_signal.send()
        self._thread.join(_TIME_TO_END)

    def _run(self) -> None:
        ranks = self._ranks
        with self._stop_signal.socket, selectors.DefaultSelector() as selector:
            selector.register(self._stop_signal.socket, selectors.EVENT_READ)
            while ranks.rank not in ranks.gone:
                for rank in ranks.take_new_links():
                    selector.register(ranks.links[rank].socket, selectors.EVENT_READ, rank)
                ready = selector.select(TICK)
                ranks.clock.advance()
                for key, _ in ready:
                    if key.fileobj is self._stop_signal.socket:
                        ranks.note_gone(self._last_status)
                    elif not self._read(key.data):
                        selector.unregister(key.fileobj)
                self._decisions.tick()
                self._reporting.run(self._inquiries.tick)
                self._releasing.run(self._releases.tick)
                self._answering.run(self._linger_answers.tick)
        self._say_goodbye(ranks.gone[ranks.rank])

    def _give_up(self) -> None:
        self._say_goodbye(replace(self._ranks.last_known(self._ranks.rank), state=State.LEFT))

    def _say_goodbye(self, own: Status) -> None:
        """Tell every rank that this coordinator has gone, also those that linger."""
        self._ranks.take_new_links()
        for link in self._ranks.links.values():
            link.send(Goodbye(own))

    def _read(self, rank: int) -> bool:
        """Act on what a rank has sent. Tell whether its link is still open."""
        received = self._ranks.links[rank].receive()
        if received is None:
            self._ranks.note_gone(replace(self._ranks.last_known(rank), state=State.FAILED))
            return False
        for message in received:
            if rank in self._ranks.present or isinstance(message, messages.Lingering):
                self._hear(rank, message)
        return True

    def _hear(self, rank: int, message: FromRank) -> None:
        match message:
            case Goodbye():
                self._ranks.note_gone(replace(message.status, rank=rank))
            case messages.Lingering():
                self._answering.run(self._linger_answers.hear, rank)
            case messages.Survey():
                self._begin_survey(asker=rank)
            case SurveyAnswer():
                self._ranks.send(message.asker, message)
            case messages.Answer() | messages.Alarm() | messages.Recovered():
                self._reporting.run(self._inquiries.hear, rank, message)
            case messages.StopRequest() | messages.Reached():
                self._decisions.hear(rank, message)
            case messages.Arrived() | messages.Ping():
                self._releasing.run(self._releases.hear, rank, message)

    def _begin_survey(self, asker: int) -> None:
        """First send what is known of each rank, which must do for those that do not answer."""
        ranks = self._ranks
        for rank in range(ranks.size):
            ranks.send(asker, SurveyAnswer(asker, ranks.last_known(rank)))
        ranks.broadcast(SurveyQuestion(asker))
