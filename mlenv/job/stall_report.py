"""Finds the ranks that hold up a job, and puts that into words."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from mlenv.core.threads import say
from mlenv.core.wording import grouped, listed, name_ranks
from mlenv.job import messages
from mlenv.job.messages import Alarm, Downlinks, Inquiry, Recovered, Reported, Status

GPU_WAIT = "a wait for the GPU"
_MOST_LINES = 4  # for the ranks at fault, and again for those that wait
# In others, such as gather and all_to_all, ranks may pass different shapes.
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")


def alike(statuses: Iterable[Status], key: Callable[[Status], Hashable]) -> list[list[Status]]:
    ordered = sorted(statuses, key=lambda status: status.rank)
    return list(grouped((key(status), status) for status in ordered).values())


def ranks_of(statuses: Iterable[Status]) -> str:
    return name_ranks(status.rank for status in statuses)


def is_held_up(status: Status) -> bool:
    """Also one that has left because its wait has failed."""
    return status.waited > 0


def report(alarm: Alarm, sender: int, statuses: Mapping[int, Status]) -> tuple[str, str]:
    """Return a sentence or two on the rank at fault, and the whole report."""
    wait = statuses[sender]
    concerned = _concerned(wait, statuses)
    waiting = [status for status in concerned if is_held_up(status)]
    at_fault = [each for each in concerned if not (is_held_up(each) or _has_passed(each, wait))]
    waits = sorted(alike(waiting, _wait_key), key=lambda ranks: (-len(ranks), ranks[0].rank))
    if not at_fault and len(waits) > 1:  # they wait for each other, so it is the fewest
        waits.sort(key=lambda ranks: (-len(ranks), ranks[0].operation != "master_first()"))
        at_fault = waits.pop()
    at_fault = at_fault or [each for each in concerned if not is_held_up(each)]
    if alarm.has_failed:  # the others are then on their way out
        at_fault = [each for each in at_fault if each.is_gone] or at_fault
    usual = waits[0][0] if waits else wait

    # The absent and the few are the likeliest to be at fault.
    findings = alike(at_fault, lambda status: _finding(status, usual))
    findings.sort(key=lambda ranks: (ranks[0].state in ("runs", "waits"), len(ranks)))
    lines = [_blame(ranks, usual) for ranks in findings[:_MOST_LINES]]
    if others := [status for ranks in findings[_MOST_LINES:] for status in ranks]:
        lines.append(f"{ranks_of(others)} hold it up in yet other places.")
    if not lines:
        lines.append("the ranks wait for each other. Look at the calls' order, and the network.")
    target = " for it" if len(at_fault) == 1 else " for them" if at_fault else ""
    for ranks in alike((s for each in waits for s in each), _shown_key)[:_MOST_LINES]:
        lines.append(_waiting(ranks, target, alarm.has_failed and wait in ranks))
    lines += _about_stopping(statuses.values())
    if alarm.is_past_limit:
        lines.append("That is past the stall limit, so the ranks exit.")
    elif not wait.is_certain and not alarm.has_failed:
        doubt = (
            "The GPU may only be busy"
            if wait.operation == GPU_WAIT
            else "That may be no wait for a rank"
        )
        lines.append(f"{doubt}, so the stall limit does not apply.")
    return lines[0], f"mlenv: {time.strftime('%H:%M:%S')}: " + "\n  ".join(lines)


def _concerned(wait: Status, statuses: Mapping[int, Status]) -> list[Status]:
    """Return the ranks that have waited about as long, those that they wait for, and so on."""
    unread = [s for s in statuses.values() if is_held_up(s) and s.waited >= wait.waited / 2]
    found = {wait.rank, *(status.rank for status in unread)}
    while unread and len(found) < len(statuses):
        peers = set(map(int, unread.pop().peers.split())) or statuses.keys()
        new = (peers - found) & statuses.keys()
        found |= new
        unread += [statuses[rank] for rank in new if is_held_up(statuses[rank])]
    return [statuses[rank] for rank in found]


def _compared(name: str, shape: str) -> tuple[str, str]:
    return name, shape if name in _SAME_SHAPE else ""


def _wait_key(status: Status) -> Hashable:
    return status.group, status.backend, status.number, _compared(status.operation, status.shape)


def _shown_key(status: Status) -> Hashable:
    return _operation(status), status.where


def _has_passed(status: Status, wait: Status) -> bool:
    called = _compared(status.called, status.called_shape)
    return status.state == "runs" and called == _compared(wait.operation, wait.shape)


def _operation(status: Status) -> str:
    parts = [f"collective {status.number}" if status.number else "", status.group_label]
    details = " of ".join(filter(None, parts))
    return f"{status.operation} ({details})" if details else status.operation


def absence(status: Status) -> str:
    """Return the rest of a sentence about a rank that neither runs nor waits."""
    if status.state == "silent":
        return "does not answer: it is stopped or cut off, or holds the GIL"
    if status.state == "left":
        return "has left the job"
    if status.where:
        return f"has left the job at {status.where}, with {status.detail.rstrip('.')}"
    return status.detail or "does not answer: its process has ended"


def _finding(status: Status, usual: Status) -> str:
    if status.state not in ("runs", "waits"):
        return absence(status)
    if status.called and status.called != usual.operation and usual.number:
        return f"called {status.called} instead, and is at {status.where}"
    if status.called in _SAME_SHAPE and status.called_shape != usual.shape and usual.number:
        shapes = f"{status.called_shape}, against the others' {usual.shape}"
        return f"passed {shapes}, and is at {status.where}"
    if is_held_up(status):
        return f"waits in {_operation(status)} instead, at {status.where}"
    return (
        f"is waiting for {status.detail}, at {status.where}"
        if status.detail
        else f"is at {status.where}"
    )


def _blame(ranks: Sequence[Status], usual: Status) -> str:
    first, finding = ranks[0], _finding(ranks[0], usual)
    place = f" on {first.host} (pid {first.pid})" if first.host else ""
    if len(ranks) == 1:
        return f"rank {first.rank}{place} holds up the job. It {finding}."
    example = f"Like the rest, rank {first.rank}{place}"
    return f"{ranks_of(ranks)} hold up the job. {example} {finding}."


def _waiting(ranks: Sequence[Status], target: str, has_failed: bool) -> str:
    who = f"{ranks_of(ranks)} {'has' if len(ranks) == 1 else 'have'} waited"
    place = f"{target} in {_operation(ranks[0])}, at {ranks[0].where}"
    if has_failed:
        return f"{who}{place}, and that has failed."
    return f"{who} {max(status.waited for status in ranks):.0f} s{place}."


def _about_stopping(statuses: Iterable[Status]) -> list[str]:
    stops = alike((status for status in statuses if status.stop), lambda status: status.stop)
    if len(stops) < 2 or not any(ranks[0].stop.startswith("stopped") for ranks in stops):
        return []
    parts = listed([f"{ranks_of(ranks)} {ranks[0].stop}" for ranks in stops], "; ", _MOST_LINES)
    if "call" in stops[0][0].stop:
        fix = "They call it unequally often: pass the job's step, as in should_stop(step)"
    else:
        fix = "Pass it only steps that every rank passes"
    return [f"In should_stop(), {parts}. {fix}."]


class Inquiries:
    """Asks every rank where it is, and prints one report for all the alarms of a stall."""

    def __init__(self, ranks: Downlinks) -> None:
        self._ranks = ranks
        self._alarms: dict[int, Alarm] = {}  # by rank; these await the open inquiry
        self._answers: dict[int, Status] = {}
        self._inquiry, self._asked_at = Inquiry(ranks.size), 0.0
        self._quiet_until = 0.0
        self._has_reported_failure = False

    def hear(self, rank: int, message: Status | Alarm | Recovered) -> None:
        ranks = self._ranks
        if isinstance(message, Status):
            if message.inquiry == self._inquiry.id:
                self._answers[rank] = message
        elif not isinstance(message, Alarm):
            self._quiet_until = 0.0
        elif self._alarms:
            self._alarms[rank] = message
            ranks.send(rank, self._inquiry)  # again, since it may have failed meanwhile
        elif self._is_news(message):
            number, self._asked_at = self._inquiry.id + 1, ranks.clock.now
            self._alarms, self._answers = {rank: message}, {}
            self._inquiry = Inquiry(
                number, message.backend, message.group, message.number, message.has_failed
            )
            ranks.broadcast(self._inquiry)
        else:
            ranks.send(rank, Reported())

    def _is_news(self, alarm: Alarm) -> bool:
        if alarm.has_failed:
            return not self._has_reported_failure
        return alarm.is_past_limit or self._ranks.clock.now >= self._quiet_until

    def tick(self) -> None:
        ranks = self._ranks
        if not self._alarms:
            return
        is_complete = len(self._answers.keys() | ranks.gone.keys()) == ranks.size
        if self._inquiry.has_failed and not ranks.gone:
            is_complete = False  # others may be about to fail with the same timeout
        is_overdue = ranks.clock.now >= self._asked_at + messages.time_to_answer(ranks.size)
        if not (is_complete or is_overdue or ranks.rank in ranks.gone):
            return
        if cause := self._report():
            ranks.broadcast(Reported(cause))
        for rank in self._alarms:
            ranks.send(rank, Reported())
        self._alarms = {}

    def _report(self) -> str:
        """Print the report, unless the stall has passed meanwhile. Return a cause to exit for."""
        ranks = self._ranks
        statuses = {rank: ranks.last_known(rank) for rank in ranks.links} | self._answers
        stalled = [
            rank for rank, each in self._alarms.items() if statuses[rank].waited >= each.waited
        ]
        if not stalled:
            return ""
        sender = max(stalled, key=lambda rank: self._alarms[rank].is_past_limit)
        alarm = self._alarms[sender]
        cause, text = report(alarm, sender, statuses)
        say(text)
        self._has_reported_failure |= alarm.has_failed
        # The rank that has waited longest is next heard when that time has doubled.
        self._quiet_until = self._asked_at + 0.6 * max(each.waited for each in statuses.values())
        return cause if alarm.is_past_limit else ""
