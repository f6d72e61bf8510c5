"""The hooks that record fixtures' effects. Only a session with distributed tests has them."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Generator
from typing import Any

import pytest

from mlenv.testing import effects
from mlenv.testing.recording import Recording

# `hookwrapper`, unlike `wrapper`, is known to every pluggy that a project may have.
Wrapper = Generator[None, Any, None]


class FixtureWatch:
    """A pytest plugin that records what the fixtures of `tests` change, for `effects.py`."""

    def __init__(self, tests: Collection[pytest.Item]) -> None:
        self._tests = set(tests)
        self._recordings: dict[Any, Recording] = {}  # by the definition of each living fixture

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Wrapper:
        # One of a wider scope may be set up for another test, and then serve one of ours.
        may_matter = fixturedef.scope != "function" or request.node in self._tests
        if not may_matter or _is_built_in(fixturedef):
            yield
            return
        recording = Recording(f"The fixture {fixturedef.argname!r}")
        self._recordings[fixturedef] = recording
        with recording.of_everything():
            outcome = yield
        has_value = outcome.excinfo is None and outcome.get_result() is not None
        if has_value and not inspect.isgeneratorfunction(fixturedef.func):
            # What such a fixture has merely run may have cached pytest's rank or device.
            recording.forget_caches()

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._recordings.pop(fixturedef, None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        if item not in self._tests:
            yield
            return
        requested = getattr(item, "fixturenames", ())
        effects.in_force[:] = [
            recording
            for fixture, recording in self._recordings.items()
            if fixture.argname in requested or fixture.scope == "function"
        ]
        effects.in_force.append(Recording("The test"))
        with effects.in_force[-1].of_patchers():
            yield
        effects.in_force.clear()


def _is_built_in(fixturedef: Any) -> bool:
    """Tell whether it is pytest's or ours, and does not stand for a `setup_method` or the like."""
    package = str(getattr(fixturedef.func, "__module__", "")).partition(".")[0]
    return package in ("_pytest", "mlenv") and "setup" not in fixturedef.argname.lower()
