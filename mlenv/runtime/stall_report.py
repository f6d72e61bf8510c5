"""Puts the ranks' answers into words. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from mlenv.core.wording import name_ranks
from mlenv.runtime.messages import Alarm, Goodbye, Status

_MOST_LINES = 8
# In others, such as gather and all_to_all, ranks may pass different shapes.
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")
_DEFAULT_GROUP = "0"


def report(
    alarm: Alarm,
    sender: int,
    statuses: Mapping[int, Status],
    absent: Mapping[int, Goodbye | None],
    places: Mapping[int, str],
) -> str:
    """`statuses` has the sender's. `absent` has None for a rank that is there but silent."""
    calls = {rank: _call(status) for rank, status in sorted(statuses.items()) if status.called}
    usual = Counter(calls.values()).most_common(1)[0][0] if calls else ("", "")
    there = [rank for rank, call in calls.items() if call == usual] or [sender]

    by_finding: dict[str, list[int]] = defaultdict(list)
    for rank, goodbye in absent.items():
        by_finding[_absence(goodbye)].append(rank)
    for rank in _concerned(alarm, statuses) - set(there):
        by_finding[_finding(statuses[rank], alarm, usual)].append(rank)

    lines = [_heading(alarm, sender, there, statuses, usual[0])]
    # The absent and the few are the likeliest to be at fault.
    findings = sorted(
        by_finding.items(), key=lambda item: (item[1][0] not in absent, len(item[1]), min(item[1]))
    )
    for finding, ranks in findings[:_MOST_LINES]:
        who = f"{name_ranks(ranks)} on {places[min(ranks)]}"
        who += "" if len(ranks) == 1 else " and others: each"
        lines.append(f"  {who} {finding}.")
    if others := [rank for _, ranks in findings[_MOST_LINES:] for rank in ranks]:
        lines.append(f"  {name_ranks(others)} are in yet other places.")
    if not findings:
        lines.append("  Every rank has reached it, so look at the network or at its size.")
    if alarm.is_past_limit:
        lines.append("  That is past the stall limit, so the ranks exit.")
    return "\n".join(lines) + "\n"


def _call(status: Status) -> tuple[str, str]:
    return status.called, status.shape if status.called in _SAME_SHAPE else ""


def _collective(name: str, group: str, number: int) -> str:
    of_group = "" if group == _DEFAULT_GROUP else f" of group {group[:12]}"
    return f"{name} (collective {number}{of_group})" if number else f"{name}{of_group}"


def _heading(
    alarm: Alarm, sender: int, there: list[int], statuses: Mapping[int, Status], name: str
) -> str:
    collective = _collective(name or statuses[sender].pending, alarm.group, alarm.number)
    if alarm.has_failed:
        failure = f"mlenv: a collective has failed on rank {sender}, at {statuses[sender].where}."
        return f"{failure} {name_ranks(there).capitalize()} got as far as {collective}."
    waiting = [rank for rank in there if _is_waiting_in(statuses[rank], alarm)]
    if not waiting:
        return f"mlenv: {name_ranks(there)} passed {collective}, where others wait."
    longest = max((statuses[rank] for rank in waiting), key=lambda status: status.milliseconds)
    return (
        f"mlenv: {name_ranks(waiting)} {'has' if len(waiting) == 1 else 'have'} waited "
        f"{longest.milliseconds / 1000:.0f} s in {collective}, at {longest.where}."
    )


def _is_waiting_in(status: Status, alarm: Alarm) -> bool:
    return (status.pending_group, status.pending_number) == (alarm.group, alarm.number)


def _concerned(alarm: Alarm, statuses: Mapping[int, Status]) -> set[int]:
    """Return the group's ranks, those of any group in which one of them waits, and so on."""
    groups, ranks = {alarm.group}, set[int]()
    while new := {rank for rank in _members(groups, statuses) if rank not in ranks}:
        ranks |= new
        groups |= {statuses[rank].pending_group for rank in new}
    return ranks


def _members(groups: set[str], statuses: Mapping[int, Status]) -> Iterator[int]:
    return (rank for rank, status in statuses.items() if groups.intersection(status.groups.split()))


def _absence(goodbye: Goodbye | None) -> str:
    if goodbye is None:
        return "does not answer: it is stopped or cut off, or holds the GIL"
    return goodbye.how or "does not answer: its process has ended"


def _finding(status: Status, alarm: Alarm, usual: tuple[str, str]) -> str:
    if status.called and status.called != usual[0]:
        return f"called {status.called} instead. It is at {status.where}"
    if status.called:
        return f"passed {status.shape}, against the others' {usual[1]}. It is at {status.where}"
    lead = "has not reached it" if alarm.group in status.groups.split() else "is in another group"
    if not status.pending:
        return f"{lead}. It is at {status.where}"
    pending = _collective(status.pending, status.pending_group, status.pending_number)
    return f"{lead}. It waits in {pending}, at {status.where}"
