"""Lets one rank's `skip` or `xfail` end a test only if no other rank fails.

The problem: to end the test at once hides a failure that another rank would have come to. To wait
for all ranks never ends if one of them waits for the rank that has skipped.

What does not work: to close that rank's connections. Only gloo notices, not NCCL or a store, and
the errors that follow cannot be told from the test's own.

The solution: the rank stays, with its connections, and leaves a note. Each other rank then leaves
one when it is done, and keeps one up while it stands still in a call that communicates. Once every
rank has a note, none can fail any more. A rank that fails first ends the test as usual.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from os import listdir  # by name, like the next, since a test may patch the module
from pathlib import Path
from time import process_time, sleep
from types import FrameType
from typing import Literal, NamedTuple, NoReturn

from mlenv.core.threads import start_thread
from mlenv.job.frames import innermost_frames

_TICK = 0.05
_TICKS_TO_BE_WAITING = 20
_TICKS_TO_BE_SURE = 10  # in which a rank that has just been released takes its note back
_IDLE_SECONDS_IN_TICK = 0.005  # of the CPU, which mlenv's own threads may use
_NATIVE_WAIT = re.compile(r"\.wait(_all)?\(")

Kind = Literal["skip", "xfail", "unittest"]


class SkipOrXfail(Exception):
    """Ends the ranks, since one has skipped and none has failed."""


class Skip(NamedTuple):
    rank: int
    kind: Kind
    reason: str

    def conclude(self) -> NoReturn:
        """End the test that is running in this process."""
        __tracebackhide__ = True
        if self.kind == "unittest" or "pytest" not in sys.modules:
            import unittest

            raise unittest.SkipTest(self.reason)
        import pytest

        if self.kind == "xfail":
            pytest.xfail(self.reason)
        pytest.skip(self.reason)


def _kind_of_skip(error: BaseException) -> Kind | None:
    pytest = sys.modules.get("pytest")
    unittest = sys.modules.get("unittest")
    if unittest and isinstance(error, unittest.SkipTest):
        return "unittest"
    if pytest and isinstance(error, pytest.skip.Exception):
        return "skip"
    if pytest and isinstance(error, pytest.xfail.Exception):
        return "xfail"
    return None


@dataclass(frozen=True)
class SkipNotes:
    """The notes of one test's ranks, which are files named `STATE.RANK`."""

    directory: Path
    world_size: int

    def first_skip(self) -> Skip | None:
        """Return that of the lowest rank which has skipped."""
        rank = min(self._ranks_that_are("skipped"), default=None)
        if rank is None:
            return None
        kind, reason = json.loads((self.directory / f"reason.{rank}").read_text())
        return Skip(rank, kind, reason)

    @contextlib.contextmanager
    def running(self, rank: int) -> Iterator[None]:
        """Run a rank's part of the test. A skip in it is held back until no rank can fail."""
        has_ended = threading.Event()
        thread = threading.get_ident()
        start_thread(
            "skips",
            lambda: self._note_waits(rank, thread, has_ended),
            "another rank's skip ends this test only at its time limit",
        )
        try:
            yield
        except BaseException as error:
            has_ended.set()
            if isinstance(error, SystemExit) and not error.code:
                (self.directory / f"done.{rank}").touch()
            kind = _kind_of_skip(error)
            if kind is None:
                raise
            (self.directory / f"reason.{rank}").write_text(json.dumps([kind, str(error)]))
            (self.directory / f"skipped.{rank}").touch()
            self._wait_for_the_others()
            raise SkipOrXfail from None
        has_ended.set()
        (self.directory / f"done.{rank}").touch()

    def _ranks_that_are(self, *states: str) -> set[int]:
        notes = (name.partition(".") for name in listdir(self.directory))
        return {int(rank) for state, _, rank in notes if state in states}

    def _wait_for_the_others(self) -> None:
        settled_ticks = 0
        while len(self._ranks_that_are("skipped", "done")) < self.world_size:
            is_settled = len(self._ranks_that_are("skipped", "done", "waiting")) == self.world_size
            settled_ticks = settled_ticks + 1 if is_settled else 0
            if settled_ticks > _TICKS_TO_BE_SURE:
                return
            sleep(_TICK)

    def _note_waits(self, rank: int, thread: int, has_ended: threading.Event) -> None:
        note = self.directory / f"waiting.{rank}"
        sampler = _WaitSampler(thread)
        while not has_ended.wait(_TICK):
            if not self._ranks_that_are("skipped"):
                continue
            if sampler.ticks_in_one_wait() >= _TICKS_TO_BE_WAITING:
                note.touch()
            else:
                note.unlink(missing_ok=True)
        note.unlink(missing_ok=True)


class _WaitSampler:
    """Tells for how long a thread has stood in one call that communicates."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._call: tuple[FrameType, int] | None = None
        self._ticks = 0
        self._cpu_time = process_time()

    def ticks_in_one_wait(self) -> int:
        earlier = self._cpu_time
        self._cpu_time = process_time()
        is_idle = self._cpu_time - earlier < _IDLE_SECONDS_IN_TICK
        frame = _waiting_frame(innermost_frames()[self._thread], is_idle=is_idle)
        call = (frame, frame.f_lasti) if frame else None
        self._ticks = self._ticks + 1 if call and call == self._call else 0
        self._call = call
        return self._ticks


def _waiting_frame(innermost: FrameType, *, is_idle: bool) -> FrameType | None:
    """Return the frame of the call in which the thread may wait for other ranks, if any."""
    if _module_of(innermost) == "torch.distributed.distributed_c10d":
        return innermost
    if _is_behind_nccl():
        return innermost  # any instruction may wait for the GPU, and it spins meanwhile
    if not is_idle:
        return None
    if _module_of(innermost).startswith("torch.") or _calls_native_wait(innermost):
        return innermost  # as in DDP's backward pass
    # A wait of mlenv's polls, so its frame is not the innermost one.
    for frame, _ in traceback.walk_stack(innermost):
        package = _module_of(frame).partition(".")[0]
        if package == "mlenv":
            runs_ranks = _module_of(frame).startswith(("mlenv.testing", "mlenv.launch"))
            return None if runs_ranks else _outermost_of_mlenv(frame)
        if package not in sys.stdlib_module_names:
            break
    return None


def _outermost_of_mlenv(frame: FrameType) -> FrameType:
    while frame.f_back and _module_of(frame.f_back).startswith("mlenv."):
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _calls_native_wait(frame: FrameType) -> bool:
    """Tell whether the line waits for a `Work` or uses a store, whose methods have no frames."""
    if _module_of(frame).partition(".")[0] in sys.stdlib_module_names:
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    store = sys.modules["torch.distributed"].Store
    values = (frame.f_locals.get(name) for name in re.findall(r"(\w+)\.", line))
    return bool(_NATIVE_WAIT.search(line)) or any(isinstance(value, store) for value in values)


def _is_behind_nccl() -> bool:
    from mlenv.runtime import torch_private  # which pytest's own process must not load

    if not sys.modules["torch"].cuda.is_initialized():
        return False
    collectives = torch_private.recorded_collectives(0.0)
    return any(each.backend != "gloo" and not each.is_finished for each in collectives)
