"""A marked test in pytest's own process, which starts its ranks and logs their reports.

No fixture of the test runs here, and none of the hooks that would expect it to have.
"""

from __future__ import annotations

import contextlib
import io
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from mlenv.core.fields import LOOPBACK
from mlenv.errors import ConfigError, SpawnError, is_broken_connection
from mlenv.launch import spawning
from mlenv.launch.processes.folder import new_folder
from mlenv.launch.processes.work import Call
from mlenv.testing import forking, pytest_private
from mlenv.testing.fakes import isolated
from mlenv.testing.measurement import Measurement
from mlenv.testing.output import Output, Sections
from mlenv.testing.rank_pytest import Address, NotRun, RankPytest
from mlenv.testing.rank_test import TIME_TO_TEAR_DOWN, Exchange, call_phase
from mlenv.testing.reports import Verdict, deciding_entry, read_entries
from mlenv.testing.running import why_skip
from mlenv.testing.skipping import SkipNotes
from mlenv.testing.warning_relay import WarningRelay

Reports = list[pytest.TestReport]


@dataclass(frozen=True)
class Options:
    """The marker's."""

    world_size: int
    log_from_all_ranks: bool = False
    backend: str = "gloo"
    start_method: str | None = None
    time_limit: float | timedelta | None = 120


class MarkedTests:
    """A plugin that takes over each test for which `options_of` returns any."""

    def __init__(self, options_of: Callable[[pytest.Item], dict[str, Any] | None]) -> None:
        self._options_of = options_of

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        options = self._options_of(item)
        if options is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in _MarkedTest(item, Options(**options)).run(nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


class _MarkedTest:
    def __init__(self, item: pytest.Item, options: Options) -> None:
        self._item = item
        self._config = item.config
        self._options = options
        self._is_captured = item.config.getoption("capture", "no") != "no"
        self._sections: Sections = []
        self._has_crashed_or_hung = False

    def run(self, nextitem: pytest.Item | None) -> Reports:
        """Return the test's reports, from its setup to its teardown."""
        start = time.perf_counter()
        with self._capturing():
            reports = self._set_up_and_call()
            # This ends the fixtures that earlier tests have left, unless the next one needs them.
            tear_down = self._hook_of("pytest_runtest_teardown", "runner")
            call = call_phase("teardown", tear_down, item=self._item, nextitem=nextitem)
            teardown = self._report(call)
        if teardown.failed or reports[-1].when != "teardown":
            reports.append(teardown)
        for report in reports:
            report.sections += self._sections
        overhead = time.perf_counter() - start - sum(report.duration for report in reports)
        reports[0].duration += max(0.0, overhead)
        return reports

    def _set_up_and_call(self) -> Reports:
        setup = self._report(call_phase("setup", self._skip_if_it_must))
        if not setup.passed:
            return [setup]
        call = call_phase("call", self._run_on_ranks)
        if call.excinfo is None:
            return call.result
        # A test that the ranks could not run has not failed as expected.
        return [setup, self._report(call, xfails=self._has_crashed_or_hung)]

    def _skip_if_it_must(self) -> None:
        """Skip before any rank starts, since one may not even get as far as pytest."""
        follow_marks = self._hook_of("pytest_runtest_setup", "skipping")
        follow_marks(item=self._item)
        try:
            reason = why_skip(self._options.world_size, self._options.backend)
        except ConfigError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if reason:
            self._item.add_marker(pytest.mark.skip(reason))  # which is reported at the test's line
            follow_marks(item=self._item)

    def _run_on_ranks(self) -> Reports:
        """Return the reports of the rank that decides the outcome, or fail if none does."""
        with new_folder() as folder:
            rank = self._describe_rank(Path(folder.path))
            error = self._spawn(rank)
            entries = read_entries(rank.exchange.reports)
            deciding = deciding_entry(entries)
            if deciding and _speaks_for_test(deciding.verdict, error):
                return [each.report(self._item) for each in entries if each.rank == deciding.rank]
            assert error is not None
            self._has_crashed_or_hung = isinstance(error, SpawnError) and error.__cause__ is None
            pytest.fail(rank.exchange.skips.explain(_text_of(error)), pytrace=False)

    def _describe_rank(self, directory: Path) -> RankPytest:
        options = self._options
        invocation = self._config.invocation_params
        name = re.sub(r"\W", "_", self._item.name)[:30]  # as pytest names it
        exchange = Exchange(
            directory / "reports",
            Output(directory, self._is_captured, options.log_from_all_ranks),
            SkipNotes.make(directory, options.world_size),
        )
        exchange.reports.touch()
        return RankPytest(
            Address.of(self._item),
            invocation.dir,
            tuple(map(str, invocation.args)),
            tuple(plugin for plugin in invocation.plugins or () if isinstance(plugin, str)),
            getattr(self._config, "workerinput", None),
            pytest_private.tmp_path_factory(self._config).mktemp(name),
            exchange,
            WarningRelay(directory / "warnings"),
            Measurement.of_this_process(str(directory)),
        )

    def _spawn(self, rank: RankPytest) -> ConfigError | SpawnError | None:
        options = self._options
        is_clean = "clean_registry" in getattr(self._item, "fixturenames", ())
        registry = isolated({}) if is_clean else contextlib.nullcontext()
        try:
            with registry, forking.ready_for(options.start_method):
                spawning.spawn_call(
                    Call(rank, (), {}, options.backend),
                    options.world_size,
                    options.start_method,
                    LOOPBACK,
                    None,
                    options.time_limit,
                    shutdown_timeout=TIME_TO_TEAR_DOWN,
                )
        except (ConfigError, SpawnError) as error:
            return error
        finally:
            self._sections += rank.exchange.output.sections(options.world_size)
            rank.warnings.show()
            if rank.measurement:
                rank.measurement.merge()
        return None

    def _report(self, call: pytest.CallInfo[Any], *, xfails: bool = True) -> pytest.TestReport:
        """Return the report of what this process did. With `xfails`, that marker applies to it."""
        plugins = ("runner", "skipping") if xfails else ("runner",)
        make_report = self._hook_of("pytest_runtest_makereport", *plugins)
        report: pytest.TestReport = make_report(item=self._item, call=call)
        return report

    def _hook_of(self, name: str, *plugins: str) -> Any:
        """Return a hook that calls only these of pytest's own plugins."""
        manager = self._config.pluginmanager
        others = manager.get_plugins() - set(map(manager.get_plugin, plugins))
        return manager.subset_hook_caller(name, others)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        """Capture what is printed here, and by ranks before their pytest has begun the test."""
        streams = {"stdout": io.StringIO(), "stderr": io.StringIO()}
        with pytest.MonkeyPatch.context() as patch:
            if self._is_captured:
                for name, stream in streams.items():
                    patch.setattr(f"sys.{name}", stream)
            yield
        for name, stream in streams.items():
            if text := stream.getvalue():
                self._sections.append((f"Captured {name} around the test", text))


def _speaks_for_test(verdict: Verdict, error: Exception | None) -> bool:
    """Tell whether a rank's report says more than the error that has ended the ranks."""
    if error is None or verdict is Verdict.FINAL:
        return True
    cause = error.__cause__
    return verdict is Verdict.BROKEN_CONNECTION and bool(cause and is_broken_connection(cause))


def _text_of(error: Exception) -> str:
    return str(error.__cause__ if isinstance(error.__cause__, NotRun) else error)
