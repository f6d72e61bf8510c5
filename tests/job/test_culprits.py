"""Who is at fault, where a rank waits for a process outside the job."""

import pytest

from mlenv.job import culprits
from mlenv.job.messages import Answer
from mlenv.job.status import CollectiveId, State, Status, Wait

OUTSIDE = Wait("all_reduce", 8, True, collective=CollectiveId("gloo", "", 21), is_outside=True)
IN_DEFAULT = Wait("barrier", 8, True, group="0")
IN_UNKNOWN = Wait("Work.wait", 8, True)


@pytest.mark.parametrize(
    ("waits", "at_fault", "outside"),
    [
        ((OUTSIDE, OUTSIDE), [], [0, 1]),
        ((OUTSIDE, IN_UNKNOWN), [], [0]),
        ((IN_DEFAULT, OUTSIDE), [], [1]),
        ((OUTSIDE, None), [], [0]),
        ((IN_DEFAULT, OUTSIDE, None), [2], []),
        ((IN_DEFAULT, None), [1], []),
    ],
)
def test_no_rank_is_blamed_for_a_wait_that_leads_outside(waits, at_fault, outside):
    statuses = [
        Status(rank, state=State.WAITS if wait else State.RUNS, wait=wait)
        for rank, wait in enumerate(waits)
    ]
    answers = {status.rank: Answer(1, status) for status in statuses}
    found = culprits.find(statuses[0], answers, has_failed=False)
    assert [status.rank for status in found.at_fault] == at_fault
    assert [status.rank for status in found.outside] == outside
