"""Finds, from every rank's answer, those that hold up a job and those that wait for them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from mlenv.core.wording import grouped
from mlenv.job.messages import Answer
from mlenv.job.status import State, Status, Wait

# In others, such as gather and all_to_all, ranks may pass different shapes.
SAME_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")


class Culprits(NamedTuple):
    at_fault: list[Status]
    waiting: list[Status]  # for those
    usual: Wait  # the one that most ranks are in
    outside: list[Status]  # if none is at fault: those that wait for a process outside the job


def alike(statuses: Iterable[Status], key: Callable[[Status], Hashable]) -> list[list[Status]]:
    """Return the statuses in groups that have the same key, each in the order of the ranks."""
    ordered = sorted(statuses, key=lambda status: status.rank)
    return list(grouped((key(status), status) for status in ordered).values())


def is_held_up(status: Status) -> bool:
    """Tell whether a rank waits, or has left because its wait has failed."""
    return status.waited > 0


def wait_of(status: Status) -> Wait:
    assert status.wait is not None
    return status.wait


def find(sender: Status, answers: Mapping[int, Answer], *, has_failed: bool) -> Culprits:
    """Return who is at fault for the wait of `sender`."""
    concerned = _concerned(sender, {rank: answer.status for rank, answer in answers.items()})
    not_waiting = [status for status in concerned if not is_held_up(status)]
    at_fault = [each for each in not_waiting if not _has_passed(answers[each.rank], sender)]
    waits = alike(filter(is_held_up, concerned), _same_wait)
    waits.sort(key=lambda ranks: (-len(ranks), ranks[0].rank))
    outside = [status for ranks in waits for status in ranks if wait_of(status).is_outside]
    if outside and not at_fault:
        return Culprits([], [each for ranks in waits for each in ranks], wait_of(sender), outside)
    if not at_fault and len(waits) > 1:
        # They wait for each other. Blame the fewest, and on a tie spare those in `master_first()`.
        waits.sort(key=lambda ranks: (-len(ranks), wait_of(ranks[0]).operation != "master_first()"))
        at_fault = waits.pop()
    if not at_fault:
        at_fault = not_waiting
    gone = [status for status in at_fault if status.is_gone]
    if has_failed and gone:  # the others are then on their way out
        at_fault = gone
    waiting = [status for ranks in waits for status in ranks]
    return Culprits(at_fault, waiting, wait_of(waiting[0] if waiting else sender), [])


def _concerned(sender: Status, statuses: Mapping[int, Status]) -> list[Status]:
    """Return the ranks that have waited about as long, those that they wait for, and so on."""
    to_follow = [
        each for each in statuses.values() if is_held_up(each) and each.waited >= sender.waited / 2
    ]
    found = {sender.rank, *(status.rank for status in to_follow)}
    while to_follow and len(found) < len(statuses):
        wait = wait_of(to_follow.pop())
        if wait.is_outside:
            continue  # no rank of the job is known to be a member
        peers = set(map(int, wait.peers.split())) or set(statuses)
        new = {rank for rank in peers - found if rank in statuses}
        found |= new
        to_follow += [statuses[rank] for rank in new if is_held_up(statuses[rank])]
    return [statuses[rank] for rank in found]


def _compared(name: str, shape: str) -> tuple[str, str]:
    """Return what must be the same on all ranks of a collective."""
    return name, shape if name in SAME_SHAPE else ""


def _same_wait(status: Status) -> Hashable:
    wait = wait_of(status)
    return wait.group, wait.collective, _compared(wait.operation, wait.shape)


def _has_passed(answer: Answer, sender: Status) -> bool:
    """Tell whether a rank has done its part in the sender's collective, and gone on."""
    wait = wait_of(sender)
    called = _compared(answer.called, answer.called_shape)
    return answer.status.state is State.RUNS and called == _compared(wait.operation, wait.shape)
