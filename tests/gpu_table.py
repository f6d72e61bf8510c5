"""gpu_table.py [PYTEST'S ARGUMENTS]: runs the GPU tests, and prints a table for docs/tested.md."""

import platform
import sys
from collections import defaultdict

import pytest
import torch


class Table:
    def __init__(self):
        self.outcomes = defaultdict(lambda: "passed")

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        self.outcomes[name] = self.outcomes[name] if report.passed else report.outcome


if not (sys.argv[1:] or torch.cuda.is_available()):
    sys.exit(f"torch {torch.__version__} sees no GPU. Name a Python whose torch does in PYTHON.")
table = Table()
options = ["-p", "mlenv.testing.plugin", "-q", "--tb=short", *(sys.argv[1:] or ["-m", "gpu"])]
if not sys.argv[1:]:
    # Four at a time. A test that hangs in pytest's own process ends only its worker.
    options += ["-p", "xdist.plugin", "-n4", "-o", "faulthandler_timeout=300"]
    options += ["-o", "faulthandler_exit_on_timeout=true"]
status = pytest.main(options, [table])
device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
print(f"\n{device}, torch {torch.__version__}, Python {platform.python_version()}\n")
print("| test | result |\n|---|---|")
for name, outcome in table.outcomes.items():
    print(f"| {name} | {outcome} |")
sys.exit(status)
