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

import linecache
import re
import sys
import threading
import traceback
from dataclasses import dataclass
from os import listdir  # by name, like the next, since a test may patch the module
from pathlib import Path
from time import process_time, sleep
from types import FrameType

from mlenv.core.threads import start_thread
from mlenv.job.frames import innermost_frames

_TICK = 0.05
_TICKS_TO_BE_WAITING = 20
_TICKS_TO_BE_SURE = 10  # in which a rank that has just been released takes its note back
_IDLE_SECONDS_IN_TICK = 0.005  # of the CPU, which mlenv's own threads may use
_NATIVE_WAIT = re.compile(r"\.wait(_all)?\(")


@dataclass(frozen=True)
class SkipNotes:
    """The notes of one test's ranks, which are files named `STATE.RANK`."""

    directory: Path
    world_size: int

    @classmethod
    def make(cls, parent: Path, world_size: int) -> SkipNotes:
        (parent / "skips").mkdir()
        return cls(parent / "skips", world_size)

    def ranks_that_are(self, *states: str) -> set[int]:
        notes = (name.partition(".") for name in listdir(self.directory))
        return {int(rank) for state, _, rank in notes if state in states}

    def explain(self, failure: str) -> str:
        """Add to a failure's text that a rank had skipped, since the others may have missed it."""
        rank = min(self.ranks_that_are("skipped"), default=None)
        if rank is None:
            return failure
        reason = (self.directory / f"reason.{rank}").read_bytes().decode()
        return f"{failure}\n\nRank {rank} had skipped: {reason}"


class RanksPart:
    """One rank's part of a test, which begins now in this thread, and which it ends or skips."""

    def __init__(self, notes: SkipNotes, rank: int) -> None:
        self._notes = notes
        self._rank = rank
        self._has_ended = threading.Event()
        self._sampler = _WaitSampler(threading.get_ident())
        start_thread(
            "skips", self._note_waits, "another rank's skip ends this test only at its time limit"
        )

    def end(self) -> None:
        self._has_ended.set()
        self._note("done").touch()

    def skip(self, reason: str) -> bool:
        """Wait until no other rank can fail. Tell whether some are left waiting for this one."""
        self._has_ended.set()
        self._note("reason").write_bytes(reason.encode(errors="replace"))
        self._note("skipped").touch()
        settled_ticks = 0
        while not self._all_are("skipped", "done"):
            is_settled = self._all_are("skipped", "done", "waiting")
            settled_ticks = settled_ticks + 1 if is_settled else 0
            if settled_ticks > _TICKS_TO_BE_SURE:
                return True
            sleep(_TICK)
        return False

    def _note(self, state: str) -> Path:
        return self._notes.directory / f"{state}.{self._rank}"

    def _all_are(self, *states: str) -> bool:
        return len(self._notes.ranks_that_are(*states)) == self._notes.world_size

    def _note_waits(self) -> None:
        note = self._note("waiting")
        while not self._has_ended.wait(_TICK):
            if not self._notes.ranks_that_are("skipped"):
                continue
            if self._sampler.ticks_in_one_wait() >= _TICKS_TO_BE_WAITING:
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
