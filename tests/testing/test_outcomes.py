"""A marked test ends as it would without the marker. The cases are in programs/outcomes.py."""

import re
from pathlib import Path

import pytest

SOURCE = (Path(__file__).parent / "programs" / "outcomes.py").read_text()
CASES = re.findall(r"def test_(\w+)", SOURCE)
RANK = re.compile(r"^\[rank [01]\] |\n-+ on rank [01] -+$")
ADDRESS = re.compile(r"0x\w+|\S*\.\.\.\w+>|(?<=[ (])\d{9,}")
# Shown where the test has no frame of its own. A rank runs the test from another function.
PYTESTS_FRAME = re.compile(r"(?m)^.*/(_pytest|pluggy)/.*\n(    .*\n)*")


def summary(run):
    """Return all that a user would see of a run, less the rank's number."""
    texts = [report.longreprtext for report in run.reports]
    for pattern in (RANK, ADDRESS, PYTESTS_FRAME):
        texts = [pattern.sub("", text) for text in texts]
    phases = [(each.nodeid, each.when, each.outcome, each.user_properties) for each in run.reports]
    return run.status, run.outcomes, phases, run.warnings, texts


@pytest.mark.parametrize("case", CASES)
def test_the_marker_leaves_the_outcome_as_it_is(users_pytest, case):
    if "subtest" in case and pytest.version_tuple < (9,):
        pytest.skip("pytest has no subtests")
    options = ("-k", f"test_{case}", "--size=7", "--tb=short")
    programs = {"test_user": "outcomes", "conftest": "hooks", "service": "service"}
    plain = users_pytest(*options, **programs)
    marked = users_pytest(*options, "--marked")
    assert plain.outcomes[-1] == case.partition("_")[0]
    assert summary(marked) == summary(plain)
