"""For testing distributed code. Nothing here imports torch into the test's own process.

The marker, in the order in which it runs:

    plugin        reads the marker
    marked        in pytest's process: starts the ranks, and logs the reports of one of them
    rank_pytest   in a rank: starts pytest, which collects that one test
    rank_test     runs the test there, and adds to the `reports`

`run_distributed_test()` is in `distributed` and `running`. `fakes` has the fake launchers.
"""

from mlenv.testing.distributed import run_distributed_test
from mlenv.testing.fakes import fake_launcher

__all__ = ["fake_launcher", "run_distributed_test"]
