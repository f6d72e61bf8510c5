"""Runs the function of `run_distributed_test()` on ranks, and brings back its skip or warnings."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from mlenv import env
from mlenv.core.fields import WORLD_SIZE
from mlenv.errors import SpawnError
from mlenv.launch import spawning
from mlenv.launch.processes.folder import new_folder
from mlenv.launch.processes.work import Call
from mlenv.registry.setters import number
from mlenv.testing import forking
from mlenv.testing.measurement import Measurement
from mlenv.testing.skipping import RanksPart, SkipNotes
from mlenv.testing.warning_relay import WarningRelay


class _Skipped(Exception):
    """Ends the ranks, since one has skipped and none has failed. It has the kind and the reason."""


def why_skip(world_size: int, backend: str) -> str | None:
    """Return why this machine cannot run a test, if it cannot.

    Raises:
        ConfigError: `world_size` is no positive number.
    """
    number(WORLD_SIZE, world_size, "the test")
    if "nccl" not in str(backend).lower():
        return None
    gpus = spawning.visible_gpus()
    if gpus >= world_size:
        return None
    return f"NCCL needs a GPU for each of {world_size} ranks; there are {gpus}"


def run_on_ranks(
    call: Call,
    *,
    world_size: int,
    log_from_all_ranks: bool,
    start_method: str | None,
    host: str,
    port: int | None,
    time_limit: float | timedelta | None,
) -> list[object]:
    """Do the work of `run_distributed_test()`, which describes the arguments."""
    __tracebackhide__ = True
    spawning.check(call)
    if reason := why_skip(world_size, str(call.backend)):
        _skip("skip", reason)
    if start_method is None and forking.can_fork(str(call.backend)):
        start_method = "fork"

    with new_folder() as folder:
        body = _Body(
            call.function,
            log_from_all_ranks,
            start_method == "fork",
            forking.first_steps() if start_method == "fork" else (),
            SkipNotes.make(Path(folder.path), world_size),
            WarningRelay(Path(folder.file("warnings"))),
            Measurement.of_this_process(folder.path),
        )
        whole = dataclasses.replace(call, function=body)
        try:
            with forking.ready_for(start_method):
                return spawning.spawn_call(whole, world_size, start_method, host, port, time_limit)
        except SpawnError as error:
            skipped = error.__cause__
            if not isinstance(skipped, _Skipped):
                error.args = (body.skips.explain(str(error)),)
                raise
        finally:
            if body.measurement:
                body.measurement.merge()
            if body.is_fork:
                body.warnings.show()
            else:
                body.warnings.issue()
    _skip(*skipped.args)


def _skip(kind: str, reason: str) -> NoReturn:
    """End the test that is running in this process."""
    __tracebackhide__ = True
    if kind == "unittest" or "pytest" not in sys.modules:
        raise unittest.SkipTest(reason)
    import pytest

    if kind == "xfail":
        pytest.xfail(reason)
    pytest.skip(reason)


def _kind_of_skip(error: BaseException) -> str | None:
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest):
        return "unittest"
    if pytest and isinstance(error, pytest.skip.Exception):
        return "skip"
    if pytest and isinstance(error, pytest.xfail.Exception):
        return "xfail"
    return None


@dataclass(frozen=True)
class _Body:
    """What each rank runs."""

    function: Callable[..., object]
    log_from_all_ranks: bool
    is_fork: bool
    first_steps: Sequence[forking.Step]
    skips: SkipNotes
    warnings: WarningRelay
    measurement: Measurement | None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self._show_log_records()
        part = RanksPart(self.skips, env.get_rank())
        try:
            with (
                self.measurement.running() if self.measurement else contextlib.nullcontext(),
                self.warnings.noting(has_filters=self.is_fork),
            ):
                for step in self.first_steps:
                    step()
                result = self.function(*args, **kwargs)
        except BaseException as error:
            if kind := _kind_of_skip(error):
                part.skip(str(error))
                raise _Skipped(kind, str(error)) from None
            if isinstance(error, SystemExit) and not error.code:
                part.end()
            raise
        part.end()
        return result

    def _show_log_records(self) -> None:
        if not (self.log_from_all_ranks or env.is_master()):
            logging.root.addHandler(logging.NullHandler())
        elif logging.root.level == logging.WARNING:  # as in a new process
            env.configure_logging(logging.INFO, all_ranks=True)
        else:
            env.configure_logging(logging.root.level, all_ranks=True)
