"""For testing distributed code. Nothing here imports torch into the test's own process."""

from mlenv.testing.distributed import run_distributed_test
from mlenv.testing.fakes import fake_launcher

__all__ = ["fake_launcher", "run_distributed_test"]
