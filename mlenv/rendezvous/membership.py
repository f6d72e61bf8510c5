"""Tells the ranks of the master's job from other processes that check in at its port.

The problem: two jobs may be given one port. A process of the wrong job must be turned away, and
must neither take a rank's place nor end the roll call as a duplicate.

What does not work: to compare the launcher's ids, where there is no launcher. And when a job calls
`init()` a second time, a new process that claims a rank may be a stranger, or that rank restarted.

The solution: ranks that have met here before show the nonce of that roll call. The master also
keeps the links of that time, which tell it whose process still lives. A new process can have a rank
only once the old one has died.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from mlenv.rendezvous.protocol import CheckIn
from mlenv.rendezvous.roster import Roster


class Standing(enum.Enum):
    OURS = enum.auto()
    OTHER_JOB = enum.auto()
    UNDECIDED = enum.auto()  # until the rank's old process checks in, or dies


def standing_of(arrival: CheckIn, roster: Roster, is_alive: Callable[[int], bool]) -> Standing:
    """Judge a check-in. `is_alive` tells whether a rank's process of the last roll call lives."""
    master = roster.master
    if master.excludes(arrival):
        return Standing.OTHER_JOB
    if arrival.last_nonce:
        return Standing.OURS if arrival.last_nonce == master.last_nonce else Standing.OTHER_JOB
    if master.last_nonce:
        return _standing_of_new_process(arrival, roster, is_alive)
    return Standing.OURS  # the first roll call, in which nothing speaks against it


def _standing_of_new_process(
    arrival: CheckIn, roster: Roster, is_alive: Callable[[int], bool]
) -> Standing:
    if arrival.world_size == roster.size:
        holder = roster.present.get(arrival.rank)
        if holder is not None and holder.last_nonce:
            return Standing.OTHER_JOB  # the rank's old process is back
    elif any(is_alive(rank) for rank in range(roster.size) if rank != roster.master.rank):
        return Standing.OTHER_JOB  # the job lives on, in another size than this one's
    return Standing.UNDECIDED if is_alive(arrival.rank) else Standing.OURS
