"""The debug log: on the logger `mlenv`, and on stderr with MLENV_DEBUG."""

import logging
import os
import re
from pathlib import Path

import pytest

from mlenv import env
from mlenv.core.log import debug


def test_a_step_reaches_the_logger_from_its_callers_line(caplog, capfd):
    os.environ.pop("MLENV_DEBUG", None)
    with caplog.at_level(logging.DEBUG, "mlenv"):
        debug("rank %d has come", 3)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("mlenv", "DEBUG")
    assert record.getMessage() == "rank 3 has come"
    assert record.filename == Path(__file__).name
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("switch", ["1", "true", " ON "])
def test_the_variable_prints_a_step_on_stderr(capfd, switch):
    os.environ["MLENV_DEBUG"] = switch
    debug("100% of the ranks have come")
    out, err = capfd.readouterr()
    assert not out
    assert re.fullmatch(
        rf"mlenv\[{os.getpid()}\] \d\d:\d\d:\d\d 100% of the ranks have come\n", err
    )


@pytest.mark.parametrize("switch", ["", "0", "False", "no", "off"])
def test_a_variable_that_says_no_prints_nothing(capfd, switch):
    os.environ["MLENV_DEBUG"] = switch
    debug("a step")
    assert capfd.readouterr() == ("", "")


def test_a_users_text_stays_on_one_line(caplog, capfd):
    os.environ["MLENV_DEBUG"] = "1"
    with caplog.at_level(logging.DEBUG, "mlenv"):
        debug("read %s", "a\nmlenv[1] b\r\x1b[2J\u2028%s")
    escaped = r"read a\nmlenv[1] b\r\x1b[2J\u2028%s"
    (line,) = capfd.readouterr().err.splitlines()
    assert line.endswith(escaped)
    assert caplog.messages == [escaped]


def test_the_log_does_not_import_logging(processes):
    source = """
        import sys, mlenv
        from mlenv.core.log import debug
        mlenv.set_rank(mlenv.get_rank())
        debug("a step")
        print("logging" in sys.modules)
    """
    assert processes.python(source, MLENV_DEBUG=1).succeeds().endswith(" a step\nFalse\n")


def test_the_names_of_the_log_and_the_watch_are_not_taken_for_misspellings():
    os.environ.update(MLENV_DEBUG="0", MLENV_WATCH="0", MLENV_PROGRESS_LIMIT="60")
    assert "warning" not in env.explain()
    os.environ["MLENV_DEBG"] = "1"
    assert "Did you mean MLENV_DEBUG?" in env.explain()
