"""A rank's watch: it knows where its thread is, and raises the alarm when that has stalled."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from mlenv.core.threads import Task, flush, say
from mlenv.errors import STALL_STATUS
from mlenv.job import calls, frames, messages, stall_report
from mlenv.job.frames import Stack
from mlenv.job.long_waits import Waiter
from mlenv.job.messages import Alarm, Inquiry, Reported, Status, Uplink, time_to_answer
from mlenv.job.sampler import Progress
from mlenv.job.stop_requests import Agreement
from mlenv.runtime import torch_private
from mlenv.runtime.options import StallTimes

_TIME_TO_FLUSH = 0.5
_STILL_ENOUGH = 0.5  # to spend the time that reading the recorder takes
_MOST_PEERS = 250  # that a message lists
_OPERATIONS = {"communication": "Work.wait", "wait": "wait", "backward": "backward"}


class Watched(NamedTuple):
    """The rank, beyond what its `Hello` says."""

    world_size: int
    local_rank: int
    device: torch.device
    backend: str
    job: str


class Watch:
    def __init__(
        self,
        watched: Watched,
        times: StallTimes,
        uplink: Uplink,
        waiter: Waiter,
        agreement: Agreement,
    ) -> None:
        self.times = times
        self._rank, self._began = watched, time.time()
        self._uplink, self._waiter, self._agreement = uplink, waiter, agreement
        self._on_gpu = watched.device.type != "cpu"
        self._progress = Progress(on_gpu=self._on_gpu)
        self._looked_at = 0.0  # how long the wait had lasted at the last alarm
        self._timeout: float | None = None  # the backend's, if that would end the process
        self._alarm: Alarm | None = None  # that awaits a verdict
        self._untried: list[int] = []  # the coordinators that have not had it
        self._answer_by, self._is_settled = math.inf, threading.Event()
        self._failure: Status | None = None
        self._is_failure_known = False

    def _waited(self) -> float:
        since = self._waiter.heard_at if self._waiter.call else self._progress.still_since
        return self._uplink.clock.now - since

    def tick(self) -> None:
        now = self._uplink.clock.now
        self._progress.sample(now, is_in_long_wait=bool(self._waiter.call))
        if self._alarm and now >= self._answer_by:
            self._pass_on(self._alarm)
        waited = self._waited()
        if waited < self._looked_at:
            self._uplink.send(messages.Recovered())
        if waited < self._looked_at or not waited:
            self._looked_at, self._timeout = 0.0, None
        elif self._alarm is None and self._uplink.links and waited >= self._next_look():
            self._look_closer(waited)

    def _look_closer(self, waited: float) -> None:
        status = self.status()
        if status.state == "waits" and status.waited < waited:
            # The thread has stood still for longer than its collective, so the GPU has gone on.
            self._progress.still_since += waited - status.waited
            return
        self._looked_at = waited
        if status.state == "waits":
            self._raise_alarm(status, status.is_certain and waited >= self.times.limit)

    def _next_look(self) -> float:
        if self._timeout is None:
            ends_process = self._rank.backend != "gloo" and self.times.warning < math.inf
            device = self._rank.device
            self._timeout = torch_private.shortest_timeout(device) if ends_process else math.inf
        due = min(self.times.warning, self._timeout / 2)
        while due <= self._looked_at:
            due *= 2
        if self._looked_at < self.times.limit:
            return min(due, self.times.limit)
        return min(due, 2 * self._looked_at)  # it was in doubt, or the verdict was lost

    def _raise_alarm(self, wait: Status, is_past_limit: bool) -> None:
        self._is_settled.clear()
        self._untried = self._uplink.coordinators
        has_failed = self._failure is not None
        self._pass_on(
            Alarm(wait.backend, wait.group, wait.number, wait.waited, has_failed, is_past_limit)
        )

    def try_next_coordinator(self) -> None:
        self._answer_by = 0.0

    def _pass_on(self, alarm: Alarm) -> None:
        """Give the alarm to the next coordinator. Without one, each node speaks for itself."""
        uplink, me = self._uplink, self._uplink.hello.rank
        is_masters = self._untried == list(uplink.links) and not uplink.gone
        if alarm.has_failed and self._is_failure_known and not is_masters:
            return self.hear(Reported())  # another coordinator would report it again
        if untried := [rank for rank in self._untried if rank not in uplink.gone]:
            self._answer_by = uplink.clock.now + time_to_answer(self._rank.world_size)
            self._untried, self._alarm = untried[1:], alarm
            uplink.send(alarm, untried[0])
            return
        absent = {rank: uplink.gone.get(rank) or Status(rank, "", 0) for rank in uplink.links}
        statuses = absent | {me: self.status()}
        cause, text = stall_report.report(alarm, me, statuses)
        if self._rank.local_rank <= 1:
            say(f"{text}\n  The other ranks cannot be asked.")
        self.hear(Reported(cause if alarm.is_past_limit else ""))

    def hear(self, verdict: Reported) -> None:
        if verdict.fatal_cause:
            _exit(verdict.fatal_cause)
        self._alarm = None
        self._is_settled.set()

    def answer(self, inquiry: Inquiry) -> Status:
        size = self._rank.world_size
        status = replace(self.status(), inquiry=inquiry.id)
        self._is_failure_known |= inquiry.has_failed
        if inquiry.id >= size:
            self._answer_by = self._uplink.clock.now + 2 * time_to_answer(size)
        asked = inquiry.backend, inquiry.group, inquiry.number
        for each in torch_private.recorded_collectives(self._began) if inquiry.number else ():
            if (each.backend, each.group, each.number) == asked:
                status = replace(status, called=each.name, called_shape=each.shape)
        return status

    def report_failure(self, error: BaseException) -> None:
        """Have the rank at fault named, before this one's end breaks the links."""
        if min(self.times) < math.inf and self._uplink.links:
            stack, causes = frames.of_error(error), (error, error.__cause__ or error.__context__)
            # The recorder does not mark a failure, so its last entry may be one that went well.
            is_last = any(map(calls.has_come_from_collective, causes))
            operation = "a collective" if is_last else "communication"
            status = self._in_wait(self._status_at(stack), stack, operation, or_last=is_last)
            self._failure = replace(status, waited=max(1.0, self._waited()))
            self._raise_alarm(self._failure, is_past_limit=False)
            self._is_settled.wait(4 * time_to_answer(self._rank.world_size))

    def bare_status(self) -> Status:
        """Return what can be said without looking at the thread."""
        hello = self._uplink.hello
        return Status(
            hello.rank, hello.host, hello.pid, "runs", "an unknown line", job=self._rank.job
        )

    def last_status(self, error: BaseException | None) -> Status:
        if error is None:
            return replace(self._status_at([]), state="left", where="")
        cause = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
        status = self._failure or self._status_at(frames.of_error(error))
        return replace(status, state="failed", detail=cause[:300])

    def _status_at(self, stack: Stack) -> Status:
        hello = self._uplink.hello
        return Status(
            hello.rank,
            hello.host,
            hello.pid,
            state="runs",
            where=frames.users_line(stack),
            detail=_awaited_worker(stack),
            share=self._progress.share,
            uptime=time.time() - self._began,
            job=self._rank.job,
            stop=self._agreement.describe(),
        )

    def status(self) -> Status:
        if self._failure:
            return self._failure
        stack, call, waited = self._progress.stack(), self._progress.current_call(), self._waited()
        status = self._status_at(stack)
        if operation := self._waiter.call:
            peers = "0" if self._waiter.arrived.awaited == "rank 0" else ""
            return replace(
                status,
                state="waits",
                operation=operation,
                waited=waited,
                is_certain=True,
                peers=peers,
            )
        if call is None or not stack or calls.kind_of_call(stack[0][0]) != call:
            return status
        if call == "wait" and waited >= min(self.times):
            call = calls.confirm_wait(stack[0][0])
        if call == "other" and not self._on_gpu:
            return status
        wait = self._in_wait(status, stack, _OPERATIONS.get(call, stall_report.GPU_WAIT))
        if call == "communication" or (call == "backward" and not self._on_gpu):
            return replace(wait, waited=waited, is_certain=True)
        # The GPU may only be busy, or a future be local. Only the recorder can tell.
        if wait.number:
            return replace(wait, waited=min(waited, wait.waited), is_certain=True)
        return status if call in ("future", "other") else replace(wait, waited=waited)

    def _in_wait(
        self, status: Status, stack: Stack, operation: str, *, or_last: bool = False
    ) -> Status:
        """Add what the frames of `torch.distributed` tell, and then what the recorder does."""
        in_c10d = [frame for frame, _ in stack if frames.module_of(frame) == frames.C10D]
        operation = in_c10d[-1].f_code.co_name if in_c10d else operation
        status = replace(status, state="waits", operation=operation)
        if frame := next((each for each in in_c10d if "group" in each.f_code.co_varnames), None):
            arguments, name = frame.f_locals, frame.f_code.co_name
            group = arguments.get("group") or dist.group.WORLD
            status = _in_group(replace(status, operation=name), group)
            if name in ("send", "recv"):
                peer = arguments.get("dst" if name == "send" else "src")
                return replace(status, peers=status.peers if peer is None else str(peer))
        is_worth_it = or_last or self._waited() >= _STILL_ENOUGH
        return self._with_recorded(status, or_last) if is_worth_it else status

    def _with_recorded(self, status: Status, or_last: bool) -> Status:
        """Add the watched thread's oldest pending collective, or its last one, with its age."""
        others = set(map(str, frames.python_threads() - {self._progress.thread}))
        ours = [
            each
            for each in torch_private.recorded_collectives(self._began)
            if each.thread not in others and status.group in ("", each.group)
        ]
        pending = [each for each in ours if not each.is_finished] or ours[-1:] * or_last
        if not pending:
            return status
        oldest = pending[0]
        group = next((g for g in torch_private.all_groups() if g.group_name == oldest.group), None)
        return replace(
            _in_group(status, group),
            operation=oldest.name,
            backend=oldest.backend,
            number=oldest.number,
            shape=oldest.shape,
            waited=time.time() - oldest.began,
        )


def _in_group(status: Status, group: object) -> Status:
    if not isinstance(group, dist.ProcessGroup):
        return status
    name, label, peers = str(group.group_name), "", list[int]()
    if group is not dist.group.WORLD:
        description = str(getattr(group, "group_desc", ""))
        is_mesh = description.startswith("mesh_")
        label = f'mesh "{description.removeprefix("mesh_")}"' if is_mesh else f"group {name[:12]}"
        with contextlib.suppress(KeyError):  # it has been destroyed
            peers = dist.get_process_group_ranks(group) if group.size() <= _MOST_PEERS else []
    return replace(status, group=name, group_label=label, peers=" ".join(map(str, peers)))


def _awaited_worker(stack: Stack) -> str:
    for frame, _ in stack:
        is_loaders = frames.module_of(frame) == "torch.utils.data.dataloader"
        if is_loaders and frame.f_code.co_name == "_get_data":
            pid = torch_private.awaited_worker(frame)
            return "a DataLoader worker" + (f" (pid {pid})" if pid else "")
    return ""


def _exit(cause: str) -> NoReturn:
    """Nothing less interrupts a collective."""

    def leave_word() -> None:
        # The launcher would otherwise blame the rank that exits first.
        details = {"py_callstack": cause, "timestamp": str(int(time.time()))}
        text = json.dumps({"message": {"message": cause, "extraInfo": details}})
        with contextlib.suppress(KeyError, OSError):
            Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(text)
        flush(sys.stdout, sys.stderr)

    with contextlib.suppress(RuntimeError):
        Task(leave_word).done.wait(_TIME_TO_FLUSH)
    os._exit(STALL_STATUS)
