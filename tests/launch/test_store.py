"""The store that `mlenv run` serves at MASTER_ADDR:MASTER_PORT."""

import contextlib
import ipaddress
import os
import re
import signal
import struct
from pathlib import Path

import pytest
from launch.helpers import PROGRAMS, family, ranks_of, signal_members
from support import PYTHON, WARM_RUN, eventually, free_port, is_running, script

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
    job = run(script(WAITS), *flags)
    port = port_of(job)
    (address,) = listeners(port)
    assert address.is_loopback if is_private else address.is_unspecified
    Path("stop").touch()
    job.succeeds()
    assert not listeners(port)


def server_of(job):
    (inode,) = listeners(port_of(job)).values()

    def holders():
        return [pid for pid in family(job.pid)[1:] if f"socket:[{inode}]" in sockets_of(pid)]

    def has_begun():
        """The zygote holds the socket while it imports torch, and has children."""
        found = holders()
        return len(found) == 1 and family(found[0]) == found and found[0]

    return eventually(has_begun)


def sockets_of(pid):
    with contextlib.suppress(OSError):  # it has just closed one
        return [str(each.readlink()) for each in Path(f"/proc/{pid}/fd").iterdir()]
    return []


def test_it_ends_with_a_launcher_that_is_killed(run):
    Path("temp").mkdir()
    job = run(script(WAITS), variables={"TMPDIR": os.path.abspath("temp")})
    server = server_of(job)
    job.popen.kill()
    eventually(lambda: not is_running(server) and not os.listdir("temp"), 10)


def test_its_death_is_said_and_ends_no_healthy_rank(run):
    job = run(script(WAITS))
    signal_members(job, [server_of(job)], signal.SIGKILL)
    eventually(lambda: "the ranks' store is gone" in job.output)
    Path("stop").touch()
    job.succeeds()


@pytest.mark.parametrize(
    "variables",
    [{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}, {"TORCHELASTIC_USE_AGENT_STORE": False}],
)
def test_after_torchruns_way_out_rank_0_serves_a_new_store_for_each_group(run, variables):
    source = """
        import os, time, torch.distributed as dist
        for _ in range(3):
            dist.init_process_group("gloo")
            dist.barrier()
            rank = dist.get_rank()
            dist.destroy_process_group()
            time.sleep(0.3 + 0.3 * rank)  # a shared store would have rank 1's old address
        print(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """
    assert run(script(source), variables=variables).succeeds(90) == "False\n" * 2


def test_a_later_attempts_store_does_not_import_torch_again(run):
    Path("site").mkdir()
    counts = """
        import sys

        def count(event, arguments):
            if event == "import" and arguments[0] == "torch.version":
                print(file=open("imports", "a"))

        sys.addaudithook(count)
    """
    script(counts, "site/sitecustomize.py")
    program = script("import sys, time; time.sleep(0.5); sys.exit(1)")
    job = run(program, "-n1", "--max-restarts=2", variables={"PYTHONPATH": "site"})
    assert job.fails().count("restart ") == 3 and Path("imports").read_text() == "\n"


@pytest.mark.parametrize("name", ["ENABLE_FILE_TIMER", "HEALTH_CHECK_PORT"])
def test_a_service_of_torchruns_agent_that_we_lack_draws_a_warning(run, name):
    output = run(script("print('ran')"), "-n1", variables={f"TORCHELASTIC_{name}": 1}).succeeds()
    assert re.fullmatch(f"mlenv: ignoring TORCHELASTIC_{name}=1 .*Use torchrun.*\nran\n", output)


@pytest.mark.shipped_default
def test_that_way_out_works_on_several_nodes_and_after_a_restart(processes):
    line = f"{WARM_RUN} -n1 --nnodes=2 --rdzv-endpoint=127.0.0.1:{free_port()} --max-restarts=1"
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        print(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    command = (*line.split(), "--rdzv-backend=c10d", script(source))
    nodes = [processes.start(*command, variables=variables) for _ in range(2)]
    assert ["False" in node.succeeds().splitlines() for node in nodes] == [True, True]
