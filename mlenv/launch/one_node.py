"""A job of one node, which has nobody to meet or to wait for."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import time

from mlenv.job.status import Status
from mlenv.launch.attempts import Attempt, NodeReport, RankControls, RestartCounts, Verdict, judge
from mlenv.launch.blame import with_culprits
from mlenv.launch.placement import Alone
from mlenv.launch.ports import reserve_port
from mlenv.launch.processes.failure import Failure
from mlenv.launch.processes.layout import Layout, new_run_id


class OneNode:
    """Implements `Nodes`. All attempts have the same port, which is held in between."""

    def __init__(self, placement: Alone, ranks: int, max_restarts: int) -> None:
        self._reservation = contextlib.ExitStack()
        port = self._reservation.enter_context(reserve_port(placement.port))
        self._layout = Layout([ranks], 0, placement.host, port, placement.run_id or new_run_id())
        self._counts = RestartCounts(0, 0, max_restarts)
        self._began = time.time()

    def meet(self) -> Attempt:
        return Attempt(self._layout, self._counts, [socket.gethostname()], self._began)

    def follow_others(self, ranks: RankControls) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def survey(self, unless_asked_within: float | None = None) -> list[Status]:
        return []

    def declare_stall(self, stall: Failure) -> None:
        pass

    def conclude(self, report: NodeReport) -> Verdict:
        cause = with_culprits(report.cause, report.notes)
        verdict = judge(cause, self._counts)
        self._counts = verdict.next_counts or self._counts
        host = socket.gethostname() if cause and cause.ranks_at_fault else ""
        return dataclasses.replace(verdict, stop_reason=report.stop_reason, host=host)

    def leave(self, why: str) -> None:
        self._reservation.close()

    def keeps_record(self) -> bool:
        return True

    def speaks_for_itself(self) -> bool:
        return True
