"""Ranks that end in different ways give one report. The cases are in programs/ranks.py."""

import re
from pathlib import Path

import pytest
from support import line_of


@pytest.fixture
def run(users_pytest):
    return lambda case: users_pytest(f"test_user.py::test_{case}", test_user="ranks")


def torn_down():
    return sorted(int(path.name[-1]) for path in Path().glob("torn-down-*"))


def test_the_first_failure_is_shown_with_its_rank_and_every_ranks_output(run):
    result = run("fails")
    assert result.outcomes == ["failed"] and torn_down() == [0, 1]
    assert result.reports[1].longrepr.reprcrash.message == "[rank 1] KeyError: 'label'"
    assert " on rank 1 " in result.failure and "Connection" not in result.failure
    assert re.findall(r"printed by (\d)\n", result.reports[-1].capstdout) == ["0", "1"]
    assert re.findall(r"mine: logged by (\d)", result.reports[-1].caplog) == ["0"]


def test_a_busy_rank_is_stopped_and_torn_down(run):
    result = run("fails_while_another_sleeps")
    assert "KeyError" in result.failure and " on rank 0 " in result.failure
    assert torn_down() == [0, 1]
    assert re.findall(r"mine: logged by (\d)", result.reports[-1].caplog) == ["0", "1"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("crashes", r"^Rank 1 was killed by SIGSEGV\n\n.*test_user.py.*in test_crashes"),
        ("exits", "^Rank 1 exited with status 0, too early"),
        ("stops_pytest", "^Rank 1 could not run the test: .*Exit: enough"),
        ("leaves_early", "(?s)RuntimeError.*Connection.* on rank 0 "),
    ],
)
def test_a_rank_that_goes_fails_the_test(run, case, words):
    result = run(case)
    assert result.outcomes == ["failed"] and re.search(words, result.failure)
    assert result.captured["Captured stdout of rank 1"] == "printed by 1\n"
    assert 0 in torn_down()


def test_the_time_limit_names_the_rank_that_hangs(run):
    result = run("hangs")
    hang = result.failure.splitlines()
    assert hang[0].endswith(f"Rank 1 stood at {line_of('test_user.py', '# for ever')} in stuck.")
    assert "Ranks 0, 2:" in hang and len(hang) <= 16, hang
    assert result.captured["Captured stdout of rank 1"] == "printed by 1\n"
    assert torn_down() == [0, 1, 2]


@pytest.mark.parametrize(("end", "outcome"), [("skip", "skipped"), ("fail", "failed")])
def test_ranks_still_meet_in_a_teardown(run, end, outcome):
    assert run(f"meets_in_teardown[{end}]").outcomes == [outcome]
    assert torn_down() == [0, 1]


@pytest.mark.parametrize(
    "kind", ["collective", "barrier", "value", "work", "group", "store", "ddp"]
)
def test_a_skip_counts_once_the_others_wait(run, kind):
    result = run(f"skips_while_another_waits[{kind}]")
    assert result.outcomes == ["skipped"]
    assert result.reports[1].longrepr[2] == "Skipped: not today"


@pytest.mark.parametrize(
    ("case", "rank"),
    [
        ("fails_after_a_skip[skip]", 1),
        ("fails_after_a_skip[xfail]", 1),
        ("fails_late_while_another_waits", 2),
        ("fails_after_collectives_of_the_others", 2),
    ],
)
def test_a_skip_hides_no_failure(run, case, rank):
    result = run(case)
    assert result.outcomes == ["failed"]
    assert "KeyError" in result.failure and f" on rank {rank} " in result.failure


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("xfails_on_one_rank", "xfailed"),
        ("is_skipped_before_any_rank_starts", "skipped"),
        ("shares_tmp_path[forkserver]", "passed"),
        ("shares_tmp_path[fork]", "passed"),
        ("shares_tmp_path[spawn]", "passed"),
        ("has_workers_that_do_not_fork", "passed"),
    ],
)
def test_other_outcomes(run, case, outcome):
    assert run(case).outcomes == [outcome]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("has_another_id_on_the_ranks", "ids must be the same in every process"),
        ("has_a_bad_time_limit", "^time_limit=-1"),
        ("has_a_bad_world_size", "^WORLD_SIZE=.?0"),
    ],
)
def test_a_test_that_cannot_run_fails_with_the_cause(run, case, words):
    result = run(case)
    assert re.search(words, result.failure) and result.status == 1 and torn_down() == []


SKIPS_ON_IMPORT = """
import os, pytest

if "RANK" in os.environ:
    pytest.skip("only on ranks", allow_module_level=True)

@pytest.mark.distributed
def test_it(): ...
"""


def test_a_module_that_only_the_ranks_skip_fails(users_pytest):
    Path("test_user.py").write_text(SKIPS_ON_IMPORT)
    assert re.search("(?s)could not run the test.*only on ranks", users_pytest().failure)


FIRST_MODULE = """
import os, pytest

@pytest.fixture(scope="module", autouse=True)
def wide():
    yield
    open(f"torn-down-{os.environ.get('RANK', 9)}", "x").close()
    assert "RANK" in os.environ

def test_plain(): ...

@pytest.mark.distributed
def test_marked(): ...
"""


def test_a_marked_test_ends_the_fixtures_that_earlier_tests_have_left(users_pytest):
    Path("test_a.py").write_text(FIRST_MODULE)
    Path("test_b.py").write_text("def test_next(): ...")
    assert users_pytest().outcomes == ["passed", "passed", "error", "passed"]
    assert torn_down() == [0, 1, 9]


TIMES_OUT = """
import signal, pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol():
    earlier = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("time is up"))
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    yield
    signal.signal(signal.SIGALRM, earlier)
"""


def test_a_plugins_own_timeout_fails_only_that_test(run):
    Path("conftest.py").write_text(TIMES_OUT)
    result = run("hangs")
    assert result.status == 1 and "time is up" in result.failure


MARKS_LATE = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.add_marker("distributed")
"""


def test_a_marked_test_never_passes_in_one_process(users_pytest):
    Path("conftest.py").write_text(MARKS_LATE)
    Path("test_user.py").write_text("def test_it(): ...")
    assert "too late to start ranks" in users_pytest().failure
