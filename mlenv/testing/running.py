"""Runs a test's function on ranks, with what surrounds it in the test's own process."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from mlenv import env
from mlenv.core.fields import WORLD_SIZE
from mlenv.errors import SpawnError
from mlenv.launch import spawning
from mlenv.launch.processes.work import Call
from mlenv.registry.setters import number
from mlenv.testing.effects import Effects
from mlenv.testing.measurement import Measurement
from mlenv.testing.skipping import Skip, SkipNotes, SkipOrXfail
from mlenv.testing.warning_relay import WarningRelay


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
    number(WORLD_SIZE, world_size, "the test")
    spawning.check(call)
    if "nccl" in str(call.backend).lower():
        gpus = spawning.visible_gpus()
        if gpus < world_size:
            reason = f"NCCL needs a GPU for each of {world_size} ranks; there are {gpus}"
            Skip(0, "skip", reason).conclude()
    effects = Effects.of_this_test(call, is_forked=start_method == "fork")

    with tempfile.TemporaryDirectory(prefix="mlenv-test-") as directory:
        skips = SkipNotes(Path(tempfile.mkdtemp(dir=directory)), world_size)
        relay = WarningRelay.of_this_process(Path(directory, "warnings"))
        measurement = Measurement.of_this_process(directory)
        body = _Body(call.function, log_from_all_ranks, effects, skips, relay, measurement)
        whole = dataclasses.replace(call, function=body)
        try:
            return spawning.spawn_call(whole, world_size, start_method, host, port, time_limit)
        except SpawnError as error:
            skip = skips.first_skip()
            if skip is None:
                raise
            if not isinstance(error.__cause__, SkipOrXfail):
                error.args = (f"{error}\n\nRank {skip.rank} had skipped: {skip.reason}",)
                raise
        finally:
            relay.show()
            if measurement:
                measurement.merge()
    skip.conclude()


@dataclass(frozen=True)
class _Body:
    """What each rank runs."""

    function: Callable[..., object]
    log_from_all_ranks: bool
    effects: Effects
    skips: SkipNotes
    relay: WarningRelay
    measurement: Measurement | None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        logging.root.handlers.clear()  # a fork copies pytest's, which nobody would read
        if self.log_from_all_ranks or env.is_master():
            env.configure_logging(all_ranks=True)
        else:
            logging.root.addHandler(logging.NullHandler())
        with (
            self.skips.running(env.get_rank()),
            self.measurement.running() if self.measurement else contextlib.nullcontext(),
            self.effects.running(),
            self.relay.running(),
        ):
            return self.function(*args, **kwargs)
