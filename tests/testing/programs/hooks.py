"""A user's conftest.py."""

import pytest
import service

service.SET_ON_IMPORT = True


def pytest_addoption(parser):
    parser.addoption("--marked", action="store_true", help="mark every test")
    parser.addoption("--size", type=int, default=0)


def pytest_configure(config):
    for name in ("patched_by_hook", "skipped_by_hook", "quiet"):
        config.addinivalue_line("markers", name)


def pytest_collection_modifyitems(config, items):
    for item in items if config.getoption("--marked") else ():
        item.add_marker(pytest.mark.distributed(time_limit=60))


def pytest_runtest_setup(item):
    if item.get_closest_marker("skipped_by_hook"):
        pytest.skip("says a hook")
    if item.get_closest_marker("patched_by_hook"):
        service.upload = lambda: "the hook's"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.when == "call" and "tmp_path" in item.fixturenames:
        assert item.funcargs["tmp_path"].is_dir()
    if report.when == "call" and item.get_closest_marker("quiet") and report.capstderr:
        report.outcome, report.longrepr = "failed", "it has printed"


def pytest_assertrepr_compare(left, right):
    return ["two clients differ"] if isinstance(left, service.Client) else None
