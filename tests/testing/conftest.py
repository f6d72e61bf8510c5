import gc
import shutil
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


class Run:
    """A plugin that keeps what a pytest has reported."""

    def __init__(self):
        self.reports, self.warnings, self.outcomes = [], [], []

    def pytest_configure(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)
        outcome = self.config.hook.pytest_report_teststatus(report=report, config=self.config)[0]
        self.outcomes += [outcome] if outcome else []

    def pytest_warning_recorded(self, warning_message):
        self.warnings.append((warning_message.category.__name__, str(warning_message.message)))

    @property
    def failure(self):
        (text,) = [report.longreprtext for report in self.reports if report.failed]
        return text

    @property
    def captured(self):
        return dict(self.reports[-1].sections)


@pytest.fixture
def users_pytest(monkeypatch):
    """Runs pytest in this process, so that all tests share one import of torch for their ranks."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, **programs):
        for name, program in programs.items():
            shutil.copy(PROGRAMS / f"{program}.py", f"{name}.py")
        users = [path.stem for path in Path().glob("*.py")]
        result = Run()
        try:
            result.status = pytest.main(["-Werror", "--strict-markers", *arguments], [result])
        finally:
            for name in users:
                sys.modules.pop(name, None)
        return result

    gc.freeze()  # each pytest ends with collections, which would go through all of torch
    yield run
    gc.unfreeze()
