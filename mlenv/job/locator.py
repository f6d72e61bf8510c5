"""Works out a rank's `Status`: from its samples, its stack, and torch's flight recorder."""

from __future__ import annotations

import contextlib
import os
import socket
import time
import traceback
from dataclasses import replace

from mlenv.job import calls, frames, long_waits
from mlenv.job.calls import Call
from mlenv.job.channels import Uplink
from mlenv.job.frames import Stack
from mlenv.job.long_waits import Waiter
from mlenv.job.messages import Awaited
from mlenv.job.progress import Progress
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
_OPERATIONS = {Call.COMMUNICATION: "Work.wait", Call.NAMED_WAIT: "wait", Call.BACKWARD: "backward"}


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
        self._progress = Progress()
        self._recorded_since = time.time()
        if watched.device is None:
            self._recorded_since -= _TIME_TO_NOTICE_GROUP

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
        self._progress.sample(self._clock.now, self._sampler.transfers_seen)

    def waited(self) -> float:
        """Return the seconds for which the thread has stood still in what may be a wait."""
        if long_waits.excused_call():
            return 0.0
        since = self._waiter.heard_at if self._waiter.call else self._sampler.still_since
        return self._clock.now - since

    def shorten_wait(self, seconds: float) -> None:
        self._sampler.still_since += seconds

    def idle(self) -> float | None:
        return self._progress.idle(self._clock.now)

    def confirm_idleness(self) -> None:
        if (self.idle() or 0.0) >= _STILL_ENOUGH:
            self._progress.ask_recorder(self._clock.now)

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

    def status(self, confirm_after: float) -> Status:
        """Return where the thread is. A wait of `confirm_after` seconds is worth a closer look."""
        self.confirm_idleness()
        stack = self._sampler.stack()
        status = self.status_at(stack)
        wait = self._long_wait() or self._wait_in_torch(stack, confirm_after)
        return replace(status, state=State.WAITS, wait=wait) if wait else status

    def status_at(self, stack: Stack) -> Status:
        return replace(
            self.bare_status(),
            where=frames.users_line(stack),
            detail=_awaited_worker(stack),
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
        wait = self._describe(
            stack, "a collective" if is_last else "communication", or_last=is_last
        )
        wait = replace(wait, seconds=max(1.0, self.waited()))
        return replace(self.status_at(stack), state=State.WAITS, wait=wait)

    def recorded(self, wanted: CollectiveId) -> Collective | None:
        """Return what this rank has called as that collective, if it has come that far."""
        for each in reversed(torch_private.recorded_collectives(self._recorded_since)):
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

    def _wait_in_torch(self, stack: Stack, confirm_after: float) -> Wait | None:
        call = self._sampler.current_call()
        waited = self.waited()
        is_on_gpu = self._sampler.is_on_gpu
        if call is None or not stack or _is_leaving(stack):
            return None
        innermost, _ = stack[0]
        if calls.kind_of_call(innermost) is not call:  # it has gone on since the sample
            return None
        if call is Call.NAMED_WAIT and waited >= confirm_after:
            call = calls.confirm_wait(innermost)
        if call is Call.OTHER and not is_on_gpu:
            return None
        wait = self._describe(stack, _OPERATIONS.get(call, GPU_WAIT))
        if call is Call.COMMUNICATION or (call is Call.BACKWARD and not is_on_gpu):
            return replace(wait, seconds=waited, is_certain=True)
        # The GPU may only be busy, or a future be local. Only the recorder can tell.
        if wait.collective:
            return replace(wait, seconds=min(waited, wait.seconds), is_certain=True)
        if call in (Call.FUTURE, Call.OTHER):
            return None
        return replace(wait, seconds=waited)

    def _describe(self, stack: Stack, operation: str, *, or_last: bool = False) -> Wait:
        """Return what the frames of `torch.distributed` tell, and then what the recorder does."""
        in_c10d = [frame for frame, _ in stack if frames.module_of(frame) == frames.C10D]
        with_group = [frame for frame in in_c10d if "group" in frame.f_code.co_varnames]
        wait = Wait(in_c10d[-1].f_code.co_name if in_c10d else operation)
        if with_group:
            name = with_group[0].f_code.co_name
            arguments = with_group[0].f_locals
            wait = _in_group(Wait(name), arguments.get("group") or dist.group.WORLD)
            if name in ("send", "recv"):
                peer = arguments.get("dst" if name == "send" else "src")
                return wait if peer is None else replace(wait, peers=str(peer))
        if or_last or self.waited() >= _STILL_ENOUGH:
            return self._with_recorded(wait, or_last=or_last)
        return wait

    def _with_recorded(self, wait: Wait, *, or_last: bool) -> Wait:
        """Add the watched thread's oldest pending collective, or its last one, with its age."""
        other_threads = {str(each) for each in frames.python_threads() - {self._sampler.thread}}
        ours = [
            each
            for each in torch_private.recorded_collectives(self._recorded_since)
            if each.thread not in other_threads and wait.group in ("", each.group)
        ]
        groups = {str(group.group_name): group for group in torch_private.all_groups()}
        pending = [each for each in ours if not each.is_finished]
        pending.sort(key=lambda each: each.group not in groups)  # torchft leaves aborted ones
        if pending:
            found = pending[0]
        elif ours and or_last:
            found = ours[-1]
        else:
            return wait
        return replace(
            _in_group(wait, groups.get(found.group)),
            operation=found.name,
            collective=_id_of(found),
            shape=found.shape,
            is_in_unlisted_group=found.group not in groups,
            seconds=time.time() - found.began,
        )


def summary_of(error: BaseException) -> str:
    """Return the line that names an exception."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return text.partition("\n")[0][:_LONGEST_CAUSE]


def _id_of(collective: Collective) -> CollectiveId:
    return CollectiveId(collective.backend, collective.group, collective.number)


def _is_leaving(stack: Stack) -> bool:
    """NCCL's destruction waits for the other ranks, which may still be saving. That is no stall."""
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


def _awaited_worker(stack: Stack) -> str:
    for frame, _ in stack:
        is_loaders = frames.module_of(frame) == "torch.utils.data.dataloader"
        if is_loaders and frame.f_code.co_name == "_get_data":
            pid = torch_private.awaited_worker(frame)
            return f"a DataLoader worker (pid {pid})" if pid else "a DataLoader worker"
    return ""
