"""Each wrong start-up, with real processes. One that must end at once has an hour's timeout."""

import os
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import PROBE, TESTS, eventually, free_port, reports, script

from mlenv import RendezvousError, env
from mlenv.core import waiting
from mlenv.rendezvous import protocol

PROGRAMS = Path(__file__).with_name("programs")

TOGETHER = TESTS / "programs" / "start_together.py"
AN_HOUR = 3600


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(processes, port):
    """Starts (rank, world size) pairs, and lets them call init() at the same moment."""

    def start_ranks(*pairs, timeout=AN_HOUR, gate="go", **variables):
        variables |= {"MLENV_RENDEZVOUS_TIMEOUT": timeout, "GATE": gate}
        started = [processes.rank(TOGETHER, *pair, port, **variables) for pair in pairs]
        eventually(lambda: all("imported" in process.output for process in started))
        Path(gate).touch()
        return started

    return start_ranks


def assert_all_raise(started, *parts):
    for process in started:
        assert process.wait(60) == 1, process.output
        message = process.output.rpartition("mlenv.errors.RendezvousError: ")[2]
        assert all(str(part) in message for part in parts), process.output
        assert "frame #" not in process.output


def init_here(rank, port, **arguments):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    before = dict(os.environ)
    with pytest.raises(RendezvousError) as caught:
        env.init(**arguments)
    assert dict(os.environ) == before and not dist.is_initialized()
    return str(caught.value)


@pytest.mark.usefixtures("finalising")
def test_absent_ranks(start):
    assert_all_raise(start((0, 8), (2, 8), timeout=3), "ranks 1, 3-7", "2 of 8")


def test_an_absent_master(port):
    message = init_here(1, port, rendezvous_timeout=0.5)
    assert f"absent at 127.0.0.1:{port} [MASTER_ADDR from the environment, MASTER_PORT" in message


@pytest.mark.parametrize("twin", [0, 1])
def test_a_rank_claimed_twice(start, twin):
    started = start((0, 3), (1, 3), (twin, 3))
    pids = [f"pid {started[index].pid}" for index in (twin, 2)]
    origin = f"RANK={twin} (from the environment)"
    assert_all_raise(started, f"Rank {twin} is claimed twice", origin, socket.gethostname(), *pids)


def test_world_sizes_differ(start):
    assert_all_raise(start((0, 2), (1, 3)), "rank 1 on", "WORLD_SIZE=3", "WORLD_SIZE=2", "rank 0")


def test_two_ranks_on_one_gpu_are_both_told(processes, port):
    program = PROGRAMS / "one_gpu.py"
    started = [processes.rank(program, rank, 2, port) for rank in (0, 1)]
    assert_all_raise(started, "Ranks 0 and 1", "GPU-5eed")


@pytest.mark.usefixtures("finalising")
def test_a_silent_program_holds_the_port(start, port):
    with socket.create_server(("127.0.0.1", port)):
        master = start((0, 2))
        other = start((1, 2), timeout=1)
        assert_all_raise(master + other, "held by a program", "Set MASTER_PORT")


def test_a_plain_torch_job_holds_the_port_and_does_not_count_us(processes, start, port):
    program = script("import torch.distributed as d; d.init_process_group('gloo'); d.barrier()")
    owner = processes.rank(program, 0, 2, port)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_listening)
    assert_all_raise(start((0, 2), (1, 2), timeout=2), "another job", "MASTER_PORT")
    for process in (processes.rank(program, 1, 2, port), owner):
        process.succeeds()


def test_another_mlenv_job_holds_the_port_and_runs_on(start):
    Path("hold").touch()
    first = start((0, 2), (1, 2))
    eventually(lambda: all("joined" in process.output for process in first))
    second = start((0, 2), (1, 2), timeout=2, gate="go again")
    assert_all_raise(second, "another job", "MASTER_PORT", f"pid {first[0].pid}")
    Path("hold").unlink()
    assert all("sum 2" in process.succeeds() for process in first)


def test_a_long_wait_says_who_is_missing_at_growing_intervals(port, capfd, monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_REPORT", 0.5)
    init_here(0, port, rendezvous_timeout=3)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("mlenv:")]
    assert len(lines) == 2  # at 0.5 s and 1.5 s; the next would be at 3.5 s
    assert all("still waiting" in line and "for rank 1 (" in line for line in lines)


def have_checked_in(count, port):
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)):
            return False
    notice = protocol.peek(dist.TCPStore("127.0.0.1", port), protocol.NOTICE, protocol.Notice)
    return notice and f"({count} of" in notice.status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("finalising")
def test_a_signal_ends_the_wait(start, port, number):
    started = start((0, 3), (1, 3))
    eventually(lambda: have_checked_in(2, port))
    for process in reversed(started):
        process.popen.send_signal(number)
        assert process.wait(30) == -number


def test_a_rank_that_dies_after_checking_in_is_named(start, port):
    master, doomed = start((0, 3), (1, 3), timeout=20)
    eventually(lambda: have_checked_in(2, port))
    doomed.popen.kill()
    assert_all_raise([master, *start((2, 3), timeout=2)], "rank 1, checked in from", doomed.pid)


def test_rubbish_in_the_store_is_passed_over(start, port):
    started = start((0, 2))
    eventually(lambda: have_checked_in(1, port))
    store = dist.TCPStore("127.0.0.1", port)
    store.add(protocol.CHECK_INS.counter, 1)  # a number that is never written
    store.set(
        protocol.CHECK_INS.message_key(store.add(protocol.CHECK_INS.counter, 1)), b"\x80\x04rubbish"
    )
    assert all("sum 2" in process.succeeds() for process in started + start((1, 2)))


def test_init_works_after_it_has_failed(processes, port):
    init_here(0, port, rendezvous_timeout=0.3)
    other = processes.rank(PROBE, 1, 2, port)
    with env.init(rendezvous_timeout=60):
        dist.all_reduce(torch.tensor([1]))
    assert reports(other.succeeds())[0]["local_rank"] == 1


def test_without_the_roll_call_other_ranks_need_no_mlenv(processes, port):
    plain = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(kept := torch.tensor([1]))  # or an old gloo can deadlock in freeing it
        dist.destroy_process_group()
    """)
    master = processes.rank(plain, 0, 2, port)
    assert reports(processes.rank(PROBE, 1, 2, port, MLENV_ROLL_CALL=0).succeeds())
    master.succeeds()


@pytest.mark.usefixtures("finalising")
def test_a_wait_in_torchs_own_rendezvous_has_a_deadline_too(processes, port, tmp_path):
    variables = {"INIT_METHOD": f"file://{tmp_path}/store", "MLENV_RENDEZVOUS_TIMEOUT": 1}
    assert_all_raise([processes.rank(PROBE, 1, 2, port, **variables)], "INIT_METHOD=file://")
