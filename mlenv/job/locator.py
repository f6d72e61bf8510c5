"""Works out a rank's `Status`: from its samples, its stack, and torch's flight recorder.

A rank waits for another if its thread has not moved, and the recorder shows a collective of that
thread which is as old and has not finished. That holds on any device. `calls.py` adds the rest.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import traceback
from dataclasses import replace

from mlenv.core.secrets import mask
from mlenv.job import calls, frames, long_waits
from mlenv.job.calls import Call
from mlenv.job.channels import Uplink
from mlenv.job.directory import name_of_store
from mlenv.job.frames import Stack
from mlenv.job.long_waits import Waiter
from mlenv.job.messages import Awaited
from mlenv.job.progress import Progress
from mlenv.job.recorder import Recorder
from mlenv.job.sampler import Sampler
from mlenv.job.status import GPU_WAIT, CollectiveId, State, Status, Wait
from mlenv.job.stop_agreement import Agreement
from mlenv.job.watched import Watched
from mlenv.runtime import dist, torch_private
from mlenv.runtime.torch_private import Collective

_STILL_ENOUGH = 0.5  # to spend the time that reading the recorder takes
_MOST_PEERS = 250  # that a message lists
_LONGEST_CAUSE = 300
# A group's first collectives may have begun before the watch noticed it.
_TIME_TO_NOTICE_GROUP = 2.0
_OPERATIONS = {
    Call.COMMUNICATION: "Work.wait",
    Call.NAMED_WAIT: "Work.wait",
    Call.BACKWARD: "backward",
}


class Locator:
    """Knows where the watched thread is. The monitor's thread calls `sample()` on each tick."""

    def __init__(
        self, watched: Watched, uplink: Uplink, waiter: Waiter, agreement: Agreement
    ) -> None:
        self.watched = watched
        self._rank = uplink.member.rank
        self._clock = uplink.clock
        self._waiter = waiter
        self._agreement = agreement
        self._sampler = Sampler(watched.thread)
        self.progress = Progress()
        is_noticed = watched.device is None
        self._recorder = Recorder(time.time() - (_TIME_TO_NOTICE_GROUP if is_noticed else 0.0))

    def follow(self, watched: Watched) -> None:
        """Take what an `init()` knows of a rank that is watched already."""
        if watched.thread is not self.watched.thread:
            self._sampler = Sampler(watched.thread)
            self._sampler.still_since = self._clock.now
        self.watched = replace(watched, started=self.watched.started)

    def sample(self) -> None:
        if not self._sampler.is_on_gpu:
            self._sampler.is_on_gpu = self.watched.device_in_use().type != "cpu"
        is_in_long_wait = bool(self._waiter.call or long_waits.excused_call())
        self._sampler.sample(self._clock.now, is_in_long_wait=is_in_long_wait)
        self.progress.sample(self._clock.now, has_worked=self._sampler.has_worked)

    def waited(self) -> float:
        """Return the seconds for which the thread has stood still in what may be a wait."""
        if long_waits.excused_call():
            return 0.0
        since = self._waiter.heard_at if self._waiter.call else self._sampler.still_since
        return self._clock.now - since

    def shorten_wait(self, seconds: float) -> None:
        self._sampler.still_since += seconds

    def idle(self) -> float | None:
        return self.progress.idle(self._clock.now)

    def bare_status(self) -> Status:
        """Return what can be said without looking at the thread."""
        return Status(
            self._rank,
            socket.gethostname(),
            os.getpid(),
            State.RUNS,
            where=frames.UNKNOWN_LINE,
            job=self.watched.job(),
        )

    def status(self, *, may_read: bool) -> Status:
        """Return where the thread is. Only if it `may_read` the recorder can this take long."""
        stack = self._sampler.stack()
        status = self.status_at(stack)
        wait = self._long_wait() or self._wait_in_torch(stack, may_read)
        return replace(status, state=State.WAITS, wait=wait) if wait else status

    def status_at(self, stack: Stack) -> Status:
        return replace(
            frames.with_place(self.bare_status(), stack),
            share=self._sampler.share,
            idle=self.idle(),
            stop=self._agreement.describe(),
        )

    def status_in_failure(self, error: BaseException) -> Status:
        """Return the wait that has ended in `error`."""
        stack = frames.of_error(error)
        causes = (error, error.__cause__ or error.__context__)
        # The recorder does not mark a failure, so its last entry may be one that went well.
        is_last = any(map(calls.has_come_from_collective, causes))
        wait = _wait_by_frames(stack, "a collective" if is_last else "communication")
        if not _is_transfer(wait):
            recorded = self._own_collectives(wait, may_read=True)
            found = _oldest_pending(recorded) or (recorded[-1] if recorded and is_last else None)
            wait = _wait_in(found, wait) if found else wait
        wait = replace(wait, seconds=max(1.0, self.waited()))
        return replace(self.status_at(stack), state=State.WAITS, wait=wait)

    def recorded(self, wanted: CollectiveId) -> Collective | None:
        """Return what this rank has called as that collective, if it has come that far."""
        for each in reversed(self._recorder.collectives(may_read=True)):
            if _id_of(each) == wanted:
                return each
        return None

    def _long_wait(self) -> Wait | None:
        if call := long_waits.excused_call():
            return Wait(call)
        if call := self._waiter.call:
            peers = "0" if self._waiter.arrived.awaited is Awaited.MASTER else ""
            return Wait(call, self.waited(), is_certain=True, peers=peers)
        return None

    def _wait_in_torch(self, stack: Stack, may_read: bool) -> Wait | None:
        call = self._sampler.current_call()
        waited = self.waited()
        if call is None or not stack or _is_leaving(stack):
            return None
        innermost, _ = stack[0]
        if calls.kind_of_call(innermost) is not call:  # it has gone on since the sample
            return None
        wait = replace(_wait_by_frames(stack, _OPERATIONS.get(call, GPU_WAIT)), seconds=waited)
        is_long = waited >= _STILL_ENOUGH

        recorded = (
            self._own_collectives(wait, may_read) if is_long and not _is_transfer(wait) else []
        )
        if pending := _oldest_pending(recorded):
            age = time.time() - pending.began
            seconds = waited if call is Call.COMMUNICATION else min(waited, age)
            return replace(_wait_in(pending, wait), seconds=seconds, is_certain=True)

        # The recorder has nothing, or has not been read.
        if call is Call.COMMUNICATION:
            return replace(wait, is_certain=True)
        if call is Call.NAMED_WAIT:
            if not (is_long and may_read):
                return wait
            return replace(wait, is_certain=True) if calls.is_about_a_group(innermost) else None
        if not self._sampler.is_on_gpu:  # so it sleeps in the backward pass
            return None if recorded else replace(wait, is_certain=may_read)
        if call is Call.OTHER and (may_read or not is_long or not torch_private.is_gpu_behind()):
            return None
        return wait  # the GPU may only be busy

    def _own_collectives(self, wait: Wait, may_read: bool) -> list[Collective]:
        """Return the watched thread's, in the group of `wait` if that is known."""
        other_threads = {str(each) for each in frames.python_threads() - {self._sampler.thread}}
        return [
            each
            for each in self._recorder.collectives(may_read=may_read)
            if each.thread not in other_threads and wait.group in ("", each.group)
        ]


def _wait_by_frames(stack: Stack, operation: str) -> Wait:
    """Return what the frames of `torch.distributed` tell of a wait, if there are any."""
    in_c10d = [frame for frame, _ in stack if frames.module_of(frame) == frames.C10D]
    with_group = [frame for frame in in_c10d if "group" in frame.f_code.co_varnames]
    if not with_group:
        return Wait(in_c10d[-1].f_code.co_name if in_c10d else operation)
    name = with_group[0].f_code.co_name
    arguments = with_group[0].f_locals
    wait = _in_group(Wait(name), arguments.get("group") or dist.group.WORLD)
    peer = arguments.get("dst" if name == "send" else "src")
    if _is_transfer(wait) and peer is not None and not wait.is_outside:
        return replace(wait, peers=str(peer))
    return wait


def _is_transfer(wait: Wait) -> bool:
    return wait.operation in ("send", "recv")


def _listed_groups() -> dict[str, dist.ProcessGroup]:
    return {str(group.group_name): group for group in torch_private.all_groups()}


def _oldest_pending(collectives: list[Collective]) -> Collective | None:
    """Prefer one of a group that torch lists. torchft leaves aborted ones in the others."""
    pending = [each for each in collectives if not each.is_finished]
    listed = _listed_groups() if pending else {}
    return min(pending, key=lambda each: each.group not in listed, default=None)


def _wait_in(collective: Collective, wait: Wait) -> Wait:
    group = _listed_groups().get(collective.group)
    return replace(
        replace(wait, is_outside=True) if group is None else _in_group(wait, group),
        operation=collective.name,
        collective=_id_of(collective),
        shape=collective.shape,
    )


def summary_of(error: BaseException) -> str:
    """Return the line that names an exception."""
    text = mask("".join(traceback.format_exception_only(error))).strip()
    return text.partition("\n")[0][:_LONGEST_CAUSE]


def _id_of(collective: Collective) -> CollectiveId:
    return CollectiveId(collective.backend, collective.group, collective.number)


def _is_leaving(stack: Stack) -> bool:
    """The watch ends with its group, so this wait is left to the launcher: see `whereabouts.py`."""
    return any(
        frames.module_of(frame) == frames.C10D and frame.f_code.co_name == "destroy_process_group"
        for frame, _ in stack
    )


def _in_group(wait: Wait, group: object) -> Wait:
    if not isinstance(group, dist.ProcessGroup):
        return wait
    name = str(group.group_name)
    if group is dist.group.WORLD:
        return replace(wait, group=name, group_label="", peers="")
    if not _is_the_jobs(group):
        return replace(wait, group=name, group_label=f"group {name[:12]}", is_outside=True)
    description = str(getattr(group, "group_desc", ""))
    if description.startswith("mesh_"):
        label = f'mesh "{description.removeprefix("mesh_")}"'
    else:
        label = f"group {name[:12]}"
    peers: list[int] = []
    if group.size() <= _MOST_PEERS:
        with contextlib.suppress(KeyError, ValueError):  # it has been destroyed
            peers = dist.get_process_group_ranks(group)
    return replace(wait, group=name, group_label=label, peers=" ".join(map(str, peers)))


def _is_the_jobs(group: dist.ProcessGroup) -> bool:
    """Tell whether a group has met in the job's store. Any other numbers its members by itself."""
    store = torch_private.store_of(group)
    with contextlib.suppress(ValueError):  # the default group has gone
        jobs_store = name_of_store(torch_private.default_store())
        return store is not None and name_of_store(store) == jobs_store
    return True
