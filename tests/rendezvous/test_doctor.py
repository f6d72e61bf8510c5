"""`mlenv doctor` says "ok" only for what it has tried."""

import re
import shutil
import socket

import pytest
from support import PYTHON, free_port, script

MAIN = "import sys, torch, mlenv.cli; sys.exit(mlenv.cli.main(['doctor']))"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def examine(processes, port):
    """Runs the doctor on two ranks, and returns rank 0's verdict and detail for each check."""

    def run(on_rank_1="", **variables):
        programs = [script(MAIN, "first.py"), script(f"{on_rank_1}\n{MAIN}", "second.py")]
        ranks = [processes.rank(programs[rank], rank, 2, port, **variables) for rank in (0, 1)]
        table, _ = (rank.succeeds() for rank in ranks)
        rows = [re.split(" {2,}", line) for line in table.rpartition("\n\n")[2].splitlines()]
        return {name: (verdict, detail) for name, verdict, detail in rows}

    return run


def test_on_one_host_it_vouches_for_no_name_and_no_network(examine, port):
    checks = examine()
    assert checks["name resolution"] == ("none", "127.0.0.1 is an address")
    assert checks["port"] == ("ok", str(port))
    assert checks["interface"][0] == "none"
    assert checks["roll call"][0] == checks["agreement"][0] == checks["open files"][0] == "ok"


def test_under_mlenv_run_it_sees_the_watch_work(processes):
    output = processes.start("mlenv", "run", "-n2", "-m", "mlenv", "doctor").succeeds()
    assert re.search("stall watch +ok", output) and "FAILED" not in output


def test_a_name_that_the_ranks_have_used_is_ok(examine, port):
    checks = examine(INIT_METHOD=f"tcp://localhost:{port}")
    assert checks["name resolution"] == ("ok", "localhost")
    assert checks["port"] == ("ok", str(port))


def test_with_a_file_it_vouches_for_no_port_and_no_agreement(examine, tmp_path):
    checks = examine(INIT_METHOD=f"file://{tmp_path}/store")
    assert checks["name resolution"][0] == checks["port"][0] == "none"
    assert checks["roll call"][0] == "off"
    assert "agreement" not in checks


def test_it_counts_the_open_files_of_every_rank(examine):
    checks = examine("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))")
    verdict, detail = checks["open files"]
    assert verdict == "warning"
    assert re.match(r"rank 1 has the least room: \d+ of 60\. ", detail)


def test_it_reports_a_fault_from_one_rank(processes, port):
    started = [processes.rank(script(MAIN), *pair, port) for pair in ((0, 2), (1, 3))]
    assert [process.wait() for process in started] == [6, 6]
    assert "roll call  FAILED" in started[0].output and "Give every rank" in started[0].output
    assert started[1].output == ""


def test_it_names_a_disagreement(processes, port):
    doctor = script(MAIN)
    started = [processes.rank(doctor, r, 2, port, TORCH_DIST_INIT_BARRIER=r) for r in (0, 1)]
    assert [process.wait() for process in started] == [6, 6]
    assert re.search("agreement  FAILED .*TORCH_DIST_INIT_BARRIER differs", started[0].output)


def test_it_tells_faults_apart_by_exit_status(processes, port):
    assert processes.start(PYTHON, "-m", "mlenv", "doctor", variables={"RANK": "two"}).wait() == 3
    with socket.create_server(("127.0.0.1", port)):
        assert processes.rank(shutil.which("mlenv"), 0, 2, port, "doctor").wait() == 5
