"""The names of pytest's that the marker needs, and that are not public. 7.0 to 9.2 have them."""

from __future__ import annotations

from typing import Any

import pytest


def tmp_path_factory(config: pytest.Config) -> pytest.TempPathFactory:
    """Return the value of that fixture, without a test that asks for it. xdist does the same."""
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    return factory


def name_rank(report: pytest.TestReport, rank: int) -> None:
    """Have a failure name its rank: below the traceback, and in the summary's line."""
    failure: Any = report.longrepr
    if getattr(failure, "reprcrash", None) is None:
        report.longrepr = f"[rank {rank}] {failure}"
    else:
        failure.reprcrash.message = f"[rank {rank}] {failure.reprcrash.message}"
        failure.addsection(f"on rank {rank}", "")
