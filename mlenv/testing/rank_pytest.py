"""The pytest of one rank. It has the user's command line, but collects and runs only one test."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from mlenv import env
from mlenv.testing.measurement import Measurement
from mlenv.testing.output import redirected
from mlenv.testing.rank_test import Exchange, RankTest
from mlenv.testing.warning_relay import WarningRelay

# `hookwrapper`, unlike `wrapper`, is known to every pluggy that a project may have.
Wrapper = Generator[None, Any, None]

# These options are for pytest's own process. A rank has the values here.
_RANKS_OPTIONS: dict[str, object] = {
    # They would start more processes, or a debugger.
    "numprocesses": 0,
    "looponfail": False,
    "usepdb": False,
    "trace": False,
    # They would empty a file or a folder as pytest starts, or send one as it ends.
    "cacheclear": False,
    "debug": None,
    "log_file": os.devnull,
    "report_log": None,
    "clean_alluredir": False,
    "pastebin": None,
    # `Output` and `Measurement` take their place.
    "capture": "no",
    "cov_source": [],
    # The test is named by its path.
    "pyargs": False,
}


class NotRun(Exception):
    """A rank's pytest has not found the test, or has stopped before its end."""


@dataclass(frozen=True)
class Address:
    """Where a test is. Unlike a node id, it needs no parsing, and xdist adds nothing to it."""

    path: Path
    names: tuple[str, ...]  # of its classes, and its own with the parameters' ids
    function: str  # its name in the module or class

    @classmethod
    def of(cls, item: pytest.Item) -> Address:
        in_file = [node for node in item.listchain() if node.path == item.path][1:]
        names = tuple(node.name for node in in_file)
        return cls(item.path, names, getattr(item, "originalname", item.name))


@dataclass(frozen=True)
class RankPytest:
    """What each rank of a marked test runs."""

    address: Address
    directory: Path  # in which the user has started pytest
    arguments: tuple[str, ...]
    plugins: tuple[str, ...]
    xdist_worker: dict[str, Any] | None  # the `workerinput` of pytest's process
    tmp_path: Path
    exchange: Exchange
    warnings: WarningRelay
    measurement: Measurement | None

    def __call__(self) -> None:
        os.chdir(self.directory)
        with contextlib.ExitStack() as cleanup:
            if self.measurement:
                cleanup.enter_context(self.measurement.running())
            session = _Session(self, cleanup)
            status = pytest.main(list(self.arguments), [*self.plugins, session])
        if session.test and session.test.ending:
            raise session.test.ending
        if session.problem or not (session.test and session.test.has_finished()):
            problem = session.problem or f"pytest has ended with {status!r}."
            raise NotRun(f"Rank {env.get_rank()} could not run the test: {problem}")


class _Session:
    """The plugin that makes a pytest a rank's. Its hooks are in the order of their calls."""

    def __init__(self, rank: RankPytest, cleanup: contextlib.ExitStack) -> None:
        self.__name__ = "mlenv-rank"  # by which `plugin.py` tells a rank
        self.test: RankTest | None = None
        self.problem = ""
        self._rank = rank
        self._address = rank.address
        self._cleanup = cleanup
        self._items: list[pytest.Item] = []
        self._is_ending = False
        self._silence = cleanup.enter_context(contextlib.ExitStack())
        self._silence.enter_context(redirected(1, os.devnull))  # for pytest's heading

    # Starting

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Wrapper:
        vars(early_config.known_args_namespace).update(_RANKS_OPTIONS)
        yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Wrapper:
        self._config = config = (yield).get_result()
        vars(config.option).update(_RANKS_OPTIONS)
        config.option.basetemp = f"{self._rank.tmp_path}-rank{env.get_rank()}"  # which it empties
        config.pluginmanager.set_blocked("faulthandler")  # `spawn()` has its own

    # Collecting. The project's other tests are passed over, so that their number costs nothing.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.perform_collect([os.path.relpath(self._address.path)])
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        return not self._address.path.is_relative_to(collection_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str) -> list[pytest.Item] | None:
        return None if name in (*self._address.names, self._address.function) else []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)  # whatever deselects it: pytest's process has chosen it

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.problem = f"collecting it has {report.outcome}.\n\n{report.longrepr}"

    # Running

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A temporary directory, which the test's ranks share."""
        return self._rank.tmp_path

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        found = [item for item in self._items if Address.of(item) == self._address]
        if len(found) == 1:
            self._run(found[0])
        else:
            self.problem = self.problem or self._describe_not_found()
        self._dismiss_plugins()
        return True

    def _run(self, item: pytest.Item) -> None:
        config = item.config
        if self._rank.xdist_worker:  # for `worker_id`; at the start, plugins would report to xdist
            config.workerinput = self._rank.xdist_worker  # type: ignore[attr-defined]
        self._silence.close()
        self.test = RankTest(item, self._rank.exchange, self._cleanup)
        config.pluginmanager.register(self.test)
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    def _describe_not_found(self) -> str:
        names = [item.name for item in self._items]
        return (
            f"it has looked for {self._address.names[-1]!r}, and found {names[:5]}. Each rank "
            "collects the test anew, so its parameters' ids must be the same in every process. "
            "Seed or sort the parameters, or pass ids= to parametrize."
        )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # pytest's process has had the others too
            self._rank.warnings.note(warning_message)

    # Ending

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.problem = f"it was stopped by {excinfo.exconly()}"
        self._dismiss_plugins()

    def pytest_internalerror(self, excrepr: object) -> None:
        self.problem = f"pytest has had an internal error.\n\n{excrepr}"
        self._dismiss_plugins()

    def _dismiss_plugins(self) -> None:
        """Let them clean up, but not hear of the session's end, at which they write their files."""
        if not self._is_ending:  # else this very hook has raised
            self._is_ending = True
            with redirected(1, os.devnull):
                self._config.hook.pytest_unconfigure(config=self._config)
        for plugin in self._config.pluginmanager.get_plugins():
            self._config.pluginmanager.unregister(plugin)
