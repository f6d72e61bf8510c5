"""`run_distributed_test()`, and the coverage of its ranks."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from mlenv import env
from mlenv.core.fields import WORLD_SIZE
from mlenv.errors import SpawnError
from mlenv.registry.setters import number


class SkipOrXfail(Exception):
    """A rank's `skip` or `xfail` on its way to the test: pytest's own do not survive pickling."""


def run_distributed_test(
    func: Callable[..., Any],
    world_size: int = 2,
    log_from_all_ranks: bool = False,
    backend: str = "gloo",
    start_method: str | None = None,
    func_args: Sequence[Any] | None = None,
    func_kwargs: Mapping[str, Any] | None = None,
    primary_addr: str = "127.0.0.1",
    primary_port: int | None = None,
    *,
    time_limit: float | timedelta | None = 120,
) -> list[Any]:
    """Run `func` on initialised ranks, and return their results. A failure is a `SpawnError`."""
    # Every pytest loads this plugin, and few start ranks.
    from mlenv.launch import spawning, work

    __tracebackhide__ = True
    number(WORLD_SIZE, world_size, "the test")
    spawning.check(work.Call(func, func_args or (), func_kwargs or {}, backend))
    if "nccl" in str(backend).lower() and (gpus := spawning.visible_gpus()) < world_size:
        _conclude("skip", f"NCCL needs a GPU for each of {world_size} ranks; there are {gpus}")
    with tempfile.TemporaryDirectory(prefix="mlenv-coverage-") as directory:
        measurement = Measurement.of_this_process(directory)
        body = _Body(func, log_from_all_ranks, measurement)
        call = work.Call(body, func_args or (), func_kwargs or {}, backend)
        try:
            return spawning.spawn_call(
                call, world_size, start_method, primary_addr, primary_port, time_limit
            )
        except SpawnError as error:
            if not isinstance(skip := error.__cause__, SkipOrXfail):
                raise
        finally:
            if measurement:
                measurement.merge()
    _conclude(*skip.args)


def _conclude(kind: str, reason: str) -> NoReturn:
    __tracebackhide__ = True
    if kind == "unittest" or "pytest" not in sys.modules:
        import unittest

        raise unittest.SkipTest(reason)
    import pytest

    if kind == "xfail":
        pytest.xfail(reason)
    pytest.skip(reason)


@dataclass(frozen=True)
class _Body:
    function: Callable[..., object]
    log_from_all_ranks: bool
    measurement: Measurement | None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        logging.root.handlers.clear()  # a fork copies pytest's, which nobody would read
        if self.log_from_all_ranks or env.is_master():
            env.configure_logging(all_ranks=True)
        else:
            logging.root.addHandler(logging.NullHandler())
        try:
            with self.measurement.running() if self.measurement else contextlib.nullcontext():
                return self.function(*args, **kwargs)
        except BaseException as error:
            if kind := _kind_of_skip(error):
                raise SkipOrXfail(kind, str(error)) from None
            raise


def _kind_of_skip(error: BaseException) -> str | None:
    pytest, unittest = sys.modules.get("pytest"), sys.modules.get("unittest")
    if unittest and isinstance(error, unittest.SkipTest):
        return "unittest"
    kinds = ("skip", "xfail") if pytest else ()
    return next((k for k in kinds if isinstance(error, getattr(pytest, k).Exception)), None)


_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _current_coverage() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


@dataclass(frozen=True)
class Measurement:
    """Adds the lines that ranks run to the coverage that the test's process is measuring."""

    directory: str
    options: dict[str, Any]
    relative_files: bool

    @classmethod
    def of_this_process(cls, directory: str) -> Measurement | None:
        current = _current_coverage()
        if not current:
            return None
        options = {name: current.get_option(f"run:{name}") or None for name in _COVERAGE_OPTIONS}
        return cls(directory, options, current.get_option("run:relative_files"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import coverage

        data_file = Path(self.directory, str(os.getpid()))
        measuring = coverage.Coverage(str(data_file), config_file=False, **self.options)
        measuring.set_option("run:relative_files", self.relative_files)
        measuring.set_option(
            "run:disable_warnings",
            ["module-not-imported", "module-not-measured", "no-data-collected", "include-ignored"],
        )
        measuring.start()
        try:
            yield
        finally:
            measuring.stop()
            measuring.save()
            data_file.with_suffix(".saved").touch()  # a rank can be ended while it saves

    def merge(self) -> None:
        import coverage

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of modules that later tests will import
            ours = _current_coverage().get_data()
        for mark in Path(self.directory).glob("*.saved"):
            theirs = coverage.CoverageData(str(mark.with_suffix("")))
            theirs.read()
            # Not `update()`: it leaves the file's hash as it was, and coverage then drops
            # one xdist worker's file as a duplicate of another's.
            files = theirs.measured_files()
            if theirs.has_arcs():
                ours.add_arcs({file: theirs.arcs(file) for file in files})
            elif files:
                ours.add_lines({file: theirs.lines(file) for file in files})
