"""Who is at fault, from made-up answers, where a real job gives those too rarely."""

import pytest

from mlenv.job import culprits
from mlenv.job.messages import Answer
from mlenv.job.status import CollectiveId, State, Status, Wait

COLLECTIVE = CollectiveId("gloo", "", 21)
IN_UNLISTED = Wait("all_reduce", 8, True, collective=COLLECTIVE, is_in_unlisted_group=True)
IN_DEFAULT = Wait("barrier", 8, True, group="0")
IN_UNKNOWN = Wait("wait", 8, True)


@pytest.mark.parametrize(
    ("waits", "is_outside"),
    [
        ((IN_UNLISTED, IN_UNLISTED), True),
        ((IN_UNLISTED, IN_UNKNOWN), True),
        ((IN_UNKNOWN, IN_UNLISTED), True),
        ((IN_DEFAULT, IN_UNKNOWN), False),
        ((IN_UNKNOWN, IN_UNKNOWN), False),
        ((IN_UNLISTED, None), False),
    ],
)
def test_a_wait_that_the_recorder_has_missed_is_judged_by_the_others(waits, is_outside):
    statuses = [
        Status(rank, state=State.WAITS if wait else State.RUNS, wait=wait)
        for rank, wait in enumerate(waits)
    ]
    answers = {status.rank: Answer(1, status) for status in statuses}
    assert culprits.find(statuses[0], answers, has_failed=False).is_fault_outside is is_outside
