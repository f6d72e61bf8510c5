"""Runs a marked test in a rank's pytest, in step with the other ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from mlenv import env
from mlenv.core.fields import T
from mlenv.core.process import after_fork
from mlenv.errors import RendezvousError, is_broken_connection
from mlenv.testing.output import Capture, Output
from mlenv.testing.reports import Entry, Verdict
from mlenv.testing.skipping import RanksPart, SkipNotes

TIME_TO_TEAR_DOWN = 10.0  # once the ranks are out of step, and a fixture may wait in vain

Phase = Literal["setup", "call", "teardown"]


class Decided(Exception):
    """Ends the ranks, since one has made a report that is final."""


@dataclass(frozen=True)
class Exchange:
    """What the ranks of one test share with each other, and with pytest's process."""

    reports: Path
    output: Output
    skips: SkipNotes


def call_phase(phase: Phase, action: Callable[..., T], **arguments: object) -> pytest.CallInfo[T]:
    """Call `action`, and keep its result, or any exception that does not stop pytest."""
    stopping = (pytest.exit.Exception, KeyboardInterrupt)
    return pytest.CallInfo.from_call(functools.partial(action, **arguments), phase, stopping)


class RankTest:
    """A plugin that takes the test through its three phases, and notes each report."""

    def __init__(self, item: pytest.Item, exchange: Exchange, cleanup: contextlib.ExitStack):
        self._item = item
        self._rank = env.get_rank()
        self._reports = cleanup.enter_context(exchange.reports.open("ab", buffering=0))
        self._capture = Capture(exchange.output, self._rank, cleanup)
        self._part = RanksPart(exchange.skips, self._rank)
        self._termination = _Termination()
        cleanup.callback(self._termination.remove_handler)
        self._is_torn_down = False
        self.ending: Exception | None = None  # to leave with, so that the other ranks are ended

    def has_finished(self) -> bool:
        """Tell whether all its reports are noted."""
        return self._is_torn_down and not self._termination.has_come

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> bool:
        try:
            with self._termination.interrupting():
                if self._run("setup").passed and not self._item.config.getoption("setuponly", None):
                    self._run("call")
        finally:
            self._part.end()
            if self.ending:
                _exit_after(TIME_TO_TEAR_DOWN)
            self._run("teardown", nextitem=None)
        self._is_torn_down = True
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note the report of a subtest. Those of the phases are logged only by pytest's process."""
        self._note(report, Verdict.FINAL if report.failed else Verdict.PASSED)

    def _run(self, phase: Phase, **arguments: object) -> pytest.TestReport:
        item = self._item
        hook = getattr(item.ihook, f"pytest_runtest_{phase}")
        call = call_phase(phase, hook, item=item, **arguments)
        for kind, text in self._capture.take_new().items():
            item.add_report_section(phase, kind, text)
        report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
        # This fails a test whose subtests have failed.
        item.config.hook.pytest_report_teststatus(report=report, config=item.config)
        self._note(report, self._judge(report, call.excinfo.value if call.excinfo else None))
        return report

    def _judge(self, report: pytest.TestReport, error: BaseException | None) -> Verdict:
        if report.passed:
            return Verdict.PASSED
        if report.skipped:
            leaves_ranks_waiting = report.when != "teardown" and self._part.skip(_reason(report))
            return Verdict.FINAL if leaves_ranks_waiting else Verdict.SKIPPED
        if error is None and report.longreprtext.startswith("[XPASS(strict)]"):
            return Verdict.STRICT_XPASS
        if error is not None and is_broken_connection(error):
            return Verdict.BROKEN_CONNECTION
        return Verdict.FINAL

    def _note(self, report: pytest.TestReport, verdict: Verdict) -> None:
        if self._termination.has_come:  # what fails from here on is not the test's fault
            return
        Entry.of(self._rank, verdict, report, self._item.config).write(self._reports)
        if verdict is Verdict.FINAL:
            self.ending = self.ending or Decided()
        elif verdict is Verdict.BROKEN_CONNECTION:
            self.ending = self.ending or RendezvousError("A rank has gone.", is_consequence=True)


def _reason(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}"


def _exit_after(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


class _Termination:
    """The SIGTERM by which ranks are ended. It stops the test, but not its fixtures' teardown."""

    def __init__(self) -> None:
        self.has_come = False
        self._interrupts = False
        signal.signal(signal.SIGTERM, self)
        after_fork(self.remove_handler)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        self._interrupts = True
        try:
            yield
        finally:
            self._interrupts = False

    def __call__(self, *_: Any) -> None:
        if not self._is_installed():  # the test has a handler of its own, which calls this one
            return
        self.has_come = True
        if self._interrupts:
            raise KeyboardInterrupt("SIGTERM")

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def remove_handler(self) -> None:
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
