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


def test_the_registry_tells_its_steps_and_no_value_that_may_be_secret(caplog):
    Path(".env").write_text("API_TOKEN=hunter1\nMASTER_PORT=23456\n")
    path = Path(".env").resolve()
    with caplog.at_level(logging.DEBUG, "mlenv"):
        with env.init():
            pass
        env.load_dotenv()
        env.declare("PASSWORD", str).set("hunter2")
        env.set_init_method("file:///hunter3")
        env.set_rank(0)
    assert f"read {path}" in caplog.messages
    assert f"init() has exported 1 of the 2 keys of {path}" in caplog.messages
    assert "took back the 1 variables that init() had exported" in caplog.messages
    assert f"load_dotenv() has exported 2 of the 2 keys of {path}" in caplog.messages
    assert re.search(r"set PASSWORD at \S*test_debug_log.py:\d+", caplog.text)
    assert "set RANK to 0 at " in caplog.text
    assert "hunter" not in caplog.text and "API_TOKEN" not in caplog.text


def test_getters_log_nothing_once_the_file_is_found(caplog):
    env.get_rank()
    with caplog.at_level(logging.DEBUG, "mlenv"):
        os.environ.update(RANK="1", WORLD_SIZE="2")
        assert (env.get_rank(), env.is_master()) == (1, False)
    assert not caplog.records


def test_a_handler_may_call_a_getter_in_any_thread(processes):
    """So no step is told before the file is known, or while the registry's lock is held."""
    Path(".env").write_text("RANK=1\nWORLD_SIZE=2\n")
    Path("other.env").write_text("A=1\n")
    source = """
        import logging, threading
        from mlenv import env

        class Asking(logging.Handler):
            def emit(self, record):
                other = threading.Thread(target=env.declare, args=["B", int], daemon=True)
                other.start()
                other.join(30)
                assert not other.is_alive(), record.getMessage()
                print(env.get_rank(), record.getMessage())

        logging.basicConfig(level=logging.DEBUG, handlers=[Asking()])
        for step in (env.get_rank, env.load_dotenv, lambda: env.load_dotenv("other.env")):
            env.reset()
            step()
        with env.scoped(rank=1), env.declare("C", int).scoped(1):
            env.set_world_size(2)
    """
    lines = processes.python(source).succeeds().splitlines()
    assert lines[0] == f"1 read {Path('.env').resolve()}"
    assert lines[-1].startswith("1 set WORLD_SIZE to 2 at ")
