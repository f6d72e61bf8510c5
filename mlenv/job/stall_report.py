"""Puts into words why a job stands still, and decides whether that ends it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlenv.core.wording import listed, name_ranks
from mlenv.job import culprits
from mlenv.job.culprits import SAME_SHAPE, Culprits, alike, is_held_up, wait_of
from mlenv.job.messages import Alarm, Answer, Exit, Trouble
from mlenv.job.status import State, Status, Wait

_MOST_LINES = 4  # for the ranks at fault, and again for those that wait
_MOST_PLACES = 8  # when no rank makes progress

Answers = Mapping[int, Answer]  # by rank


class Report(NamedTuple):
    text: str
    exit: Exit | None  # if the job must end


def report(alarm: Alarm, sender: int, answers: Answers) -> Report:
    """Return the report on an alarm of rank `sender`."""
    if alarm.trouble is Trouble.PROGRESS_LIMIT:
        return _on_idleness(answers)
    return _on_wait(alarm, answers[sender].status, answers)


def on_wait_without_watch(sender: Status, statuses: Iterable[Status]) -> Exit:
    """Return who holds up `sender`, with a line for each finding. This is for a launcher."""
    answers = {status.rank: Answer(0, status) for status in statuses}
    found = culprits.find(sender, answers, has_failed=False)
    lines = [*_blame(found, answers), *_about_waiting(found, None)]
    return _exit_for("\n".join(lines), found.at_fault, sender.waited)


def jobs_idle(statuses: Iterable[Status]) -> float | None:
    """Return the seconds since any rank that answers made progress. None if none can tell."""
    times = [each.idle for each in statuses if each.is_live and each.idle is not None]
    return min(times, default=None)


def ranks_of(statuses: Iterable[Status]) -> str:
    return name_ranks(status.rank for status in statuses)


def absence(status: Status) -> str:
    """Return the rest of a sentence about a rank that neither runs nor waits."""
    if status.state is State.SILENT:
        return "does not answer: it is stopped or cut off, or holds the GIL"
    if status.state is State.UNREACHED:
        return "cannot be reached: it is not watched, or a port is closed"
    if status.state is State.LEFT:
        return "has left the job"
    if status.where:
        return f"has failed at {status.where}, with {status.detail.rstrip('.')}"
    return status.detail or "has failed: its process has ended"


def _as_report(lines: Sequence[str], order: Exit | None) -> Report:
    return Report(f"mlenv: {time.strftime('%H:%M:%S')}: " + "\n  ".join(lines), order)


def _exit_for(cause: str, at_fault: Iterable[Status], seconds: float) -> Exit:
    """A rank that cannot be reached may be at fault, but that is no reason to avoid its node."""
    ranks = sorted(each.rank for each in at_fault if each.state is not State.UNREACHED)
    return Exit(cause, " ".join(map(str, ranks)), seconds)


# A wait that has lasted, or failed


def _on_wait(alarm: Alarm, sender: Status, answers: Answers) -> Report:
    if sender.wait is None:  # it has ended just now
        sender = replace(sender, wait=Wait("communication", alarm.seconds, is_certain=True))
    has_failed = alarm.trouble is Trouble.FAILED_COLLECTIVE
    found = culprits.find(sender, answers, has_failed=has_failed)
    lines = _blame(found, answers)
    lines += _about_waiting(found, failed_rank=sender.rank if has_failed else None)
    lines += _about_stopping(answer.status for answer in answers.values())
    wait = wait_of(sender)
    if found.outside and not has_failed:
        lines.append("The stall limit does not apply to that.")
    elif alarm.trouble is Trouble.STALL_LIMIT:
        lines.append("That is past the stall limit, so the ranks exit.")
        return _as_report(lines, _exit_for(lines[0], found.at_fault, wait.seconds))
    elif not wait.is_certain and not has_failed:
        lines.append("The GPU may only be busy, so the stall limit does not apply.")
    return _as_report(lines, None)


def _blame(found: Culprits, answers: Answers) -> list[str]:
    def finding(status: Status) -> str:
        return _finding(answers[status.rank], found.usual)

    def likeliest_first(ranks: Sequence[Status]) -> tuple[bool, bool, int]:
        """The absent and the few are the likeliest. Of the unreached, nothing is known."""
        return ranks[0].state is State.UNREACHED, ranks[0].is_live, len(ranks)

    if found.outside:
        who = ranks_of(found.outside)
        return [f"the wait of {who} may be for another job, in a group that was made apart."]
    groups = sorted(alike(found.at_fault, finding), key=likeliest_first)
    if not groups:
        return ["the ranks wait for each other. Look at the calls' order, and the network."]
    lines = [_blame_alike(ranks, finding(ranks[0])) for ranks in groups[:_MOST_LINES]]
    if others := [status for ranks in groups[_MOST_LINES:] for status in ranks]:
        lines.append(f"{ranks_of(others)} hold it up in yet other places.")
    return lines


def _blame_alike(ranks: Sequence[Status], finding: str) -> str:
    first = ranks[0]
    who = _identify(first)
    if len(ranks) == 1:
        if first.state in (State.FAILED, State.UNREACHED):
            return f"{who} {finding}."
        return f"{who} holds up the job. It {finding}."
    verbs = {State.FAILED: "have failed", State.UNREACHED: "may hold up the job"}
    verb = verbs.get(first.state, "hold up the job")
    return f"{ranks_of(ranks)} {verb}. Like the rest, {who} {finding}."


def _identify(status: Status) -> str:
    place = f" on {status.host} (pid {status.pid})" if status.host else ""
    return f"rank {status.rank}{place}"


def _finding(answer: Answer, usual: Wait) -> str:
    """Return the rest of a sentence about a rank at fault."""
    status = answer.status
    if not status.is_live:
        return absence(status)
    if usual.collective and answer.called:
        if answer.called != usual.operation:
            return f"called {answer.called} instead, and is at {status.where}"
        if answer.called in SAME_SHAPE and answer.called_shape != usual.shape:
            shapes = f"{answer.called_shape}, against the others' {usual.shape}"
            return f"passed {shapes}, and is at {status.where}"
    if is_held_up(status):
        return f"waits in {_operation(wait_of(status))} instead, at {status.where}"
    if status.detail:
        return f"is waiting for {status.detail}, at {status.where}"
    return f"is at {status.where}"


def _operation(wait: Wait) -> str:
    details = []
    if wait.collective:
        details.append(f"collective {wait.collective.number}")
    if wait.group_label:
        details.append(wait.group_label)
    return f"{wait.operation} ({' of '.join(details)})" if details else wait.operation


def _about_waiting(found: Culprits, failed_rank: int | None) -> list[str]:
    target = {0: "", 1: " for it"}.get(len(found.at_fault), " for them")
    groups = alike(found.waiting, lambda status: (_operation(wait_of(status)), status.where))
    lines = []
    for ranks in groups[:_MOST_LINES]:
        who = f"{ranks_of(ranks)} {'has' if len(ranks) == 1 else 'have'} waited"
        place = f"{target} in {_operation(wait_of(ranks[0]))}, at {ranks[0].where}"
        if any(status.rank == failed_rank for status in ranks):
            lines.append(f"{who}{place}, and that has failed.")
        else:
            lines.append(f"{who} {max(status.waited for status in ranks):.0f} s{place}.")
    return lines


def _about_stopping(statuses: Iterable[Status]) -> list[str]:
    """Explain a stall that comes of some ranks having stopped, and others not."""
    stops = alike((status for status in statuses if status.stop), lambda status: status.stop)
    if len(stops) < 2 or not any(ranks[0].stop.startswith("stopped") for ranks in stops):
        return []
    parts = listed([f"{ranks_of(ranks)} {ranks[0].stop}" for ranks in stops], "; ", _MOST_LINES)
    if "call" in stops[0][0].stop:
        fix = "They call it unequally often: pass the job's step, as in should_stop(step)"
    else:
        fix = "Pass it only steps that every rank passes"
    return [f"In should_stop(), {parts}. {fix}."]


# No progress


def _on_idleness(answers: Answers) -> Report:
    statuses = [answer.status for answer in answers.values()]
    idle = jobs_idle(statuses) or 0.0
    places = places_of(statuses)
    unknown = [status for status in statuses if _may_make_progress(status)]
    if unknown:
        headline = f"no rank that can tell has made progress for {idle:.0f} s."
        doubt = f"Nothing is known of {ranks_of(unknown)}, so the progress limit does not apply."
        return _as_report([headline, *places, doubt], None)

    headline = f"no rank has made progress for {idle:.0f} s."
    ending = "That is past the progress limit, so the ranks exit."
    longest = max(statuses, key=lambda status: status.waited)
    if longest.wait and longest.wait.is_certain and longest.waited >= idle / 2:
        found = culprits.find(longest, answers, has_failed=False)
        lines = [*_blame(found, answers), *_about_waiting(found, None)]
        order = _exit_for(f"{headline} {lines[0]}", found.at_fault, idle)
        return _as_report([headline, *lines, ending], order)
    return _as_report([headline, *places, ending], _exit_for(f"{headline} {places[0]}", [], idle))


def _may_make_progress(status: Status) -> bool:
    return status.state is State.UNREACHED or (status.is_live and status.idle is None)


def places_of(statuses: Iterable[Status]) -> list[str]:
    """Return a line for each place that ranks are at, the most crowded first."""

    def place(status: Status) -> tuple[State, str, str]:
        return status.state, status.where, status.wait.operation if status.wait else ""

    groups = sorted(alike(statuses, place), key=lambda ranks: (not ranks[0].is_live, -len(ranks)))
    lines = [_place_of(ranks) for ranks in groups[:_MOST_PLACES]]
    if others := [status for ranks in groups[_MOST_PLACES:] for status in ranks]:
        lines.append(f"{ranks_of(others)}: in yet other places.")
    return lines


def _place_of(ranks: Sequence[Status]) -> str:
    first = ranks[0]
    who = _identify(first) if len(ranks) == 1 else ranks_of(ranks)
    if not first.is_live:
        return f"{who} {absence(first)}." if len(ranks) == 1 else f"{who}: each {absence(first)}."
    who += " is" if len(ranks) == 1 else " are"
    if first.wait:
        return f"{who} in {first.wait.operation}, at {first.where}."
    if first.detail:
        example = "" if len(ranks) == 1 else f", like rank {first.rank} on {first.host},"
        return f"{who}{example} waiting for {first.detail}, at {first.where}."
    return f"{who} at {first.where}."
