"""A failed `init()` leaves nothing behind, so that the next one can succeed."""

import os
import signal
import socket
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch.distributed as dist
from support import PROBE, PYTHON, WARM_PYTHON, eventually, free_port, script

from mlenv import RendezvousError, env

PROGRAMS = Path(__file__).with_name("programs")

LOOP = PROGRAMS / "retrying.py"
STUCK = PROGRAMS / "stuck.py"
WAYS = {
    "roll-call": {},
    "no-roll-call": {"MLENV_ROLL_CALL": "0"},
    "file": {"INIT_METHOD": "file://{directory}/store"},
}


@pytest.fixture
def port():
    return free_port()


def way(name):
    return {variable: text.format(directory=Path.cwd()) for variable, text in WAYS[name].items()}


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("name", WAYS)
def test_a_loop_meets_a_late_peer_and_owns_the_group(processes, port, name, late):
    loop = LOOP
    early = [processes.rank(loop, rank, 3, port, **way(name)) for rank in {0, 1, 2} - {late}]
    eventually(lambda: all(process.output.count("failed:") >= 2 for process in early))
    for process in [*early, processes.rank(loop, late, 3, port, **way(name))]:
        assert "sum 6" in process.succeeds()


def test_a_peer_that_comes_between_two_attempts(processes, port):
    Path("pause").touch()
    early = processes.rank(LOOP, 0, 2, port, **way("file"))
    eventually(lambda: "failed:" in early.output)
    plain = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=1, world_size=2)
        print("joined", flush=True)
        dist.all_reduce(kept := torch.tensor([0]))  # or an old gloo can deadlock in freeing it
        dist.destroy_process_group()
    """
    late = processes.rank(script(plain, "plain.py"), 1, 2, port, **way("file"))
    eventually(lambda: "joined" in late.output)
    Path("pause").unlink()
    assert "sum 1" in early.succeeds()


@pytest.mark.parametrize("name", WAYS)
def test_a_failed_init_can_be_followed_by_another_world(port, name):
    os.environ.update(way(name), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    threads = set(threading.enumerate())
    with env.scoped(rank=0, world_size=2), pytest.raises(RendezvousError, match="Gave up"):
        env.init(rendezvous_timeout=0.5)
    socket.create_server(("127.0.0.1", port)).close()
    if name != "file":
        eventually(lambda: set(threading.enumerate()) <= threads, 10)
    with env.init() as ctx:
        assert (ctx.world_size, dist.get_pg_count()) == (1, 1)
    assert not dist.is_initialized()


@pytest.mark.parametrize("stuck_rank", [0, 1])
@pytest.mark.usefixtures("finalising")
def test_a_retry_meets_a_peer_that_was_restarted_while_gloo_connected(processes, port, stuck_rank):
    stuck = processes.rank(STUCK, stuck_rank, 2, port)
    loop = processes.rank(LOOP, 1 - stuck_rank, 2, port)
    eventually(lambda: "gloo to connect" in loop.output)
    stuck.popen.kill()
    stuck.wait()
    restarted = processes.rank(LOOP, stuck_rank, 2, port)
    assert "sum 3" in restarted.succeeds() and "sum 3" in loop.succeeds()


@pytest.mark.usefixtures("finalising")
def test_a_process_that_gave_up_exits_cleanly_when_the_master_goes_at_that_moment(processes, port):
    source = PROGRAMS / "giving_up.py"
    master = processes.rank(STUCK, 0, 2, port, "asleep")
    eventually(lambda: master.output)
    other = processes.rank(source, 1, 2, port, MASTER_PID=master.pid)
    assert "gloo to connect" in other.succeeds() and master.wait() == -signal.SIGKILL


@pytest.mark.usefixtures("finalising")
def test_a_stale_file_is_named_and_kept(processes, port):
    variables = way("file") | {"MLENV_RENDEZVOUS_TIMEOUT": 2}
    killed = script("import os, mlenv; mlenv.init(); mlenv.barrier(); os.kill(os.getpid(), 9)")
    for process in [processes.rank(killed, r, 2, port, **way("file")) for r in (0, 1)]:
        process.fails()
    for rank in (0, 1):
        assert "probably stale" in processes.rank(PROBE, rank, 2, port, **variables).fails()
    assert Path("store").exists()


@pytest.mark.usefixtures("finalising")
def test_an_exception_waits_for_no_subgroup(processes, port):
    program = PROGRAMS / "raising_beside_subgroup.py"
    failing, sleeping = (processes.rank(program, rank, 2, port) for rank in (0, 1))
    assert failing.wait(60) == 1 and "KeyError: 'mine'" in failing.output
    assert sleeping.popen.poll() is None


def test_an_abandoned_attempt_leaves_no_group_and_harms_no_profiler(processes):
    assert processes.start(WARM_PYTHON, PROGRAMS / "abandoning.py").succeeds(60) == "no group\n"


@pytest.mark.skipif(not find_spec("gevent"), reason="needs gevent")
def test_gevents_patch_is_refused_at_once_with_a_way_that_works(processes, port):
    program = script("""
        from gevent import monkey

        monkey.patch_all()
        import time, torch.distributed as dist
        from mlenv import ConfigError, env

        try:
            env.init()
        except ConfigError as error:
            assert "cannot run under gevent" in str(error)
            dist.init_process_group("gloo")
            with env.init():
                print("sum", env.all_reduce(1))
            time.sleep(0.2)  # or an old gloo can deadlock in freeing that call's tensor
            dist.destroy_process_group()
    """)
    for process in [processes.rank(program, rank, 2, port, python=PYTHON) for rank in (0, 1)]:
        assert "sum 2\n" in process.succeeds()
