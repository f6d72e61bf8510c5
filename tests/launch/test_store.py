"""The store that `mlenv run` serves at MASTER_ADDR:MASTER_PORT."""

import ipaddress
import os
import re
import signal
import struct
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS, family, ranks_of, signal_members
from support import PYTHON, eventually, free_port, is_running, script

JOINS = PROGRAMS / "joins_the_store.py"
WAITS = """
    import os, time
    print("pid", os.getpid(), "port", os.environ["MASTER_PORT"])
    while not os.path.exists("stop"):
        time.sleep(0.02)
"""
LISTEN = "0A"


def facts(output):
    return sorted(re.findall(r"FACTS (\d \d \d True)", output))


def listeners(port):
    """Return the inode of each socket that listens on `port`, by address."""
    found = {}
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            address, number = row[1].split(":")
            if row[3] == LISTEN and int(number, 16) == port:
                words = [int(word, 16) for word in re.findall(".{8}", address)]
                found[ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))] = row[9]
    return found


def port_of(job):
    ranks_of(job)
    return int(re.search(r"port (\d+)", job.output)[1])


@pytest.mark.life
def test_ranks_join_it_as_they_do_torchruns_and_each_attempt_has_a_new_one(run, processes):
    flags = ("--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port")
    control = processes.start(PYTHON, "-m", "torch.distributed.run", *flags, free_port(), JOINS)
    expected = facts(control.succeeds())
    assert expected == ["0 0 1 True", "0 1 1 True"]
    output = run(JOINS, "--max-restarts=1").succeeds()
    assert facts(output) == [*expected, "1 0 1 True", "1 1 1 True"]


def test_a_program_has_it_too(processes):
    job = processes.start("mlenv", "run", "-n2", "--no-python", PYTHON, JOINS)
    assert len(facts(job.succeeds())) == len(job.output.splitlines()) == 2


@pytest.mark.parametrize(
    ("flags", "is_private"),
    [((), True), (("--master-addr=localhost",), True), (("--local-addr=node01.invalid",), False)],
)
def test_it_is_on_loopback_unless_an_address_is_named(run, flags, is_private):
    job = run(script(WAITS), *flags, method="fork")
    port = port_of(job)
    (address,) = listeners(port)
    assert address.is_loopback if is_private else address.is_unspecified
    Path("stop").touch()
    job.succeeds()
    assert not listeners(port)


def server_of(job):
    (inode,) = listeners(port_of(job)).values()
    (pid,) = (
        pid
        for pid in family(job.pid)
        if any(f"socket:[{inode}]" == str(each.readlink()) for each in descriptors(pid))
    )
    return pid


def descriptors(pid):
    return [each for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_socket()]


def test_it_ends_with_a_launcher_that_is_killed(run):
    Path("temp").mkdir()
    job = run(script(WAITS), method="fork", variables={"TMPDIR": os.path.abspath("temp")})
    server = server_of(job)
    job.popen.kill()
    eventually(lambda: not is_running(server) and not os.listdir("temp"), 10)


def test_its_death_is_said_and_ends_no_healthy_rank(run):
    job = run(script(WAITS), method="fork")
    signal_members(job, [server_of(job)], signal.SIGKILL)
    eventually(lambda: "the ranks' store is gone" in job.output)
    Path("stop").touch()
    job.succeeds()
