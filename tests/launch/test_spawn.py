import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch.helpers import METHODS, PROGRAMS, family
from support import PYTHON, TORCHS_CHATTER, captured, eventually, free_port, is_running

from mlenv import ConfigError, SpawnError, env
from mlenv.launch.processes import system
from mlenv.registry.state import state


def total_of_ranks(offset=0):
    total = torch.tensor([env.get_rank() + offset])
    dist.all_reduce(total)
    return total.item()


def spawn(fn, nprocs=2, **options):
    return env.spawn(fn, nprocs, **{"time_limit": 120} | options)


@pytest.mark.parametrize("method", METHODS)
def test_results_come_in_rank_order_from_an_initialised_world(method, capsys):
    before = dict(os.environ)
    torch.ones(500, 500) @ torch.ones(500, 500)  # a fork after this used to hang

    def work(factor, *, offset):
        print(f"out {env.get_rank()} é")
        os.write(2, b"err\n")
        product = (torch.ones(500, 500) @ torch.ones(500, 500))[0, 0].item()
        return env.get_rank() * factor, total_of_ranks(offset), env.is_initialized(), product

    results = spawn(work, args=(10,), kwargs={"offset": 1}, start_method=method)
    assert results == [(0, 3, True, 500), (10, 3, True, 500)]
    output = capsys.readouterr()
    assert sorted(TORCHS_CHATTER.sub("", output.out).splitlines()) == ["out 0 é", "out 1 é"]
    assert output.err.count("err\n") == 2
    assert dict(os.environ) == before and not dist.is_initialized()


@pytest.mark.life
def test_without_gpus_the_default_is_one_rank():
    assert env.spawn(lambda: (env.get_world_size(), total_of_ranks(5))) == [(1, 5)]


def test_ranks_import_only_the_submodules_that_the_function_uses():
    __import__("torch.distributed.tensor")
    __import__("logging.config")

    def work():
        return total_of_ranks(), logging.config.__name__, "torch.distributed.tensor" in sys.modules

    assert spawn(work, 1) == [(0, "logging.config", False)]


def test_large_tensors_and_local_classes_come_back():
    class Box:
        def __init__(self):
            self.tensor = torch.full((20_000_000,), env.get_rank())

    boxes = spawn(Box)
    assert [(type(box), box.tensor.sum().item()) for box in boxes] == [(Box, 0), (Box, 20_000_000)]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_ranks_share_no_random_state(method):
    def draw():
        return torch.rand(1, dtype=torch.double).item(), np.random.rand(), random.random()

    np.random.seed(0)
    draws = [*spawn(draw, start_method=method), *spawn(draw, start_method=method)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


def test_ranks_get_the_callers_present_surroundings(tmp_path, monkeypatch):
    def look():
        import late_module

        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        return os.getcwd(), os.environ["LATE"], late_module.NAME, torch.get_num_threads(), visible

    for threads, visible in ((1, ""), (2, "-1")):
        folder = tmp_path / str(threads)
        folder.mkdir()
        (folder / "late_module.py").write_text(f"NAME = {threads}")
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        os.environ.update(LATE=folder.name, OMP_NUM_THREADS=folder.name)
        os.environ.update(CUDA_VISIBLE_DEVICES=visible)
        threads_possible = min(threads, os.cpu_count())
        assert spawn(look, 1) == [(str(folder), folder.name, threads, threads_possible, visible)]


def test_ranks_get_the_callers_present_limits_and_can_save_its_classes(processes):
    assert processes.start(PYTHON, PROGRAMS / "spawns_after_changes.py").succeeds() == ""


@pytest.mark.parametrize("workers", ["spawn", "forkserver"])
def test_workers_that_do_not_fork_get_the_callers_classes(processes, workers):
    processes.start(PYTHON, PROGRAMS / "spawns_with_workers.py", workers).succeeds()


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_a_ranks_files_and_children_finish_and_the_callers_are_left_alone(method):
    def work():
        logging.archive = zipfile.ZipFile("rank.zip", "w")
        logging.archive.writestr("name", "text")
        subprocess.Popen("sleep 0.3; echo text > child", shell=True)

    with zipfile.ZipFile("caller.zip", "w") as ours:
        spawn(work, 1, start_method=method)
        assert not Path(ours.filename).read_bytes()
    assert Path("child").read_text() == "text\n"
    assert zipfile.ZipFile("rank.zip").read("name") == b"text"


def test_a_busy_native_thread_gets_the_gil_before_the_exit(monkeypatch):
    monkeypatch.syspath_prepend(PROGRAMS)
    spawn(lambda: __import__("native_thread").start(), 1)
    assert Path("finished").exists()


@pytest.mark.parametrize("name", ["srun-block", "srun-torchrun", "openmpi4-multi-host"])
def test_the_world_is_private_whatever_started_the_caller(name):
    Path(".env").write_text("MLENV_LAUNCHER=none\nMASTER_PORT=1\nINIT_METHOD=file:///no\nRANK=7")
    os.environ.update(captured(name, 3))
    job = env.get_job_id()

    def look():
        identity = {"SLURM_PROCID", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
        return env.topology(), total_of_ranks(), identity, env.get_job_id()

    for rank, (topology, total, identity, job_id) in enumerate(spawn(look)):
        assert (topology.rank, topology.local_rank, topology.world_size) == (rank, rank, 2)
        assert (topology.num_nodes, topology.launcher, total, identity) == (1, "mlenv", 1, set())
        assert job_id == job or "srun" not in name


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_a_rank_can_spawn(method):
    with env.init():
        results = spawn(lambda: spawn(total_of_ranks, 2, start_method="fork"), start_method=method)
    assert results == [[1, 1], [1, 1]]


@pytest.mark.parametrize("method", METHODS)
def test_ranks_read_declared_variables_as_the_caller_does(method, tmp_path, capsys):
    Path(".env").write_text("DEPTH=3\nMLENV_LAUNCHER=none")
    Path("outputs").mkdir()
    state.start_afresh({}, import_directory=str(tmp_path))
    os.chdir("outputs")
    depth = env.declare("DEPTH", int)
    words = env.declare("WORDS", lambda text: text.upper())
    words.set("A")
    results = spawn(
        lambda: (depth.get(), words.get(), "DEPTH" in env.explain()), start_method=method
    )
    assert results == [(3, "A", True)] * 2 and "mlenv:" not in capsys.readouterr().err


def test_the_store_outlives_rank_0s_function():
    def work():
        if env.get_rank() == 1:
            time.sleep(0.5)
            return dist.TCPStore(env.get_master_addr(), env.get_master_port()).add("key", 4)

    assert spawn(work) == [None, 4]


def test_a_port_is_used_if_it_is_free():
    free = free_port()
    assert spawn(env.get_master_port, port=free) == [free, free]
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = holder.getsockname()[1]
        with pytest.warns(UserWarning, match=f"port {taken} is not free"):
            assert taken not in spawn(env.get_master_port, port=taken)


def test_many_spawns_several_at_a_time():
    spawn(int)
    descriptors = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: spawn(total_of_ranks, args=(n,)), range(40)))
    assert results == [[2 * n + 1] * 2 for n in range(40)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def fail_by(action):
    """Rank 2 acts while the others wait for it in a collective."""

    def work():
        env.barrier()
        return action() if env.get_rank() == 2 else env.barrier()

    with pytest.raises(SpawnError) as caught:
        spawn(work, 3)
    assert "Connection" not in str(caught.value)
    return caught.value


def test_the_error_leads_with_the_real_cause():
    def look_up():
        threading.Timer(600, int).start()  # must not hold up the report
        return {}["missing"]

    for _ in range(5):
        error = fail_by(look_up)
        assert str(error).startswith("Rank 2 raised KeyError: 'missing'\n\nTraceback")
        assert re.search(r'test_spawn.py", line \d+, in look_up\n +return {}\["miss', str(error))
        assert isinstance(error.__cause__, KeyError)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 2 was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), r"(?s)by SIGSEGV.*test_spawn.py.*<lambda>"),
        (lambda: sys.exit(3), "Rank 2 exited with status 3"),
        (lambda: os._exit(0), "Rank 2 exited with status 0, too early"),
        (threading.Lock, "Rank 2 .*result, a lock, cannot be pickled"),
    ],
    ids=["kill", "segfault", "exit", "no-result", "unpicklable"],
)
def test_other_ends_are_named(action, words):
    assert re.search(words, str(fail_by(action)))


def test_the_time_limit_shows_each_ranks_stack_and_ends_even_a_deaf_rank():
    def sleeping():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("pid").write_text(str(os.getpid()))
        time.sleep(600)

    with pytest.raises(SpawnError) as caught:
        spawn(lambda: sleeping() if env.get_rank() else env.barrier(), time_limit=4)
    assert re.search(
        r"(?s)ranks 0-1 .*Rank 1:.*in sleeping.*Rank 0:.*env.barrier", str(caught.value)
    )
    assert "threading.py" not in str(caught.value)
    assert not is_running(Path("pid").read_text())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fn": 3}, "fn=3"),
        *(({"nprocs": bad}, "nprocs") for bad in (0, -1, True, "2", 2.0)),
        ({"args": "text"}, "args='text'"),
        ({"kwargs": [1]}, "kwargs="),
        ({"args": (1, threading.Lock())}, "Argument 1 .*cannot be pickled"),
        ({"port": 70000}, "70000"),
        ({"time_limit": 0}, "time_limit=0"),
        ({"start_method": "thread"}, "start_method='thread'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ConfigError, match=words):
        env.spawn(**{"fn": print, "nprocs": 1} | arguments)


@pytest.mark.parametrize(
    ("method", "number"),
    [("forkserver", signal.SIGINT), *((method, signal.SIGKILL) for method in METHODS)],
)
def test_no_process_outlives_the_caller(processes, tmp_path, method, number):
    (tmp_path / "temp").mkdir()
    command = (PYTHON, PROGRAMS / "spawns_deaf_ranks.py", method)
    caller = processes.start(*command, variables={"TMPDIR": tmp_path / "temp"})
    eventually(lambda: caller.output.count("ready") == 2, 120)
    pids = family(caller.pid)
    assert len(pids) >= 6  # with the supervisor, two ranks and a child of each
    caller.popen.send_signal(number)
    assert caller.wait() == -number
    eventually(lambda: not any(map(is_running, pids)), 10)
    assert not list((tmp_path / "temp").glob("mlenv-*"))


def test_where_forking_is_unsafe_ranks_are_fresh_interpreters(monkeypatch):
    monkeypatch.setattr(system, "CAN_FORK_SAFELY", False)  # stands in for macOS
    command_line = spawn(lambda: Path("/proc/self/cmdline").read_text(), 1)[0]
    assert "Rank" in command_line.split("\0")


def test_a_notebooks_function_runs_and_prints_into_its_cell(caplog):
    from jupyter_client.manager import run_kernel

    caplog.set_level(logging.CRITICAL)
    cells = [
        "import mlenv\nbase = 10\ndef work(d):\n    print('hello')\n    return base // d",
        "print(mlenv.spawn(lambda: work(mlenv.get_rank() + 1), 2, time_limit=100))",
        "mlenv.spawn(work, 1, args=(0,), time_limit=100)",
    ]
    texts = [""] * len(cells)
    with run_kernel() as kernel:
        for index, cell in enumerate(cells):

            def collect(message, index=index):
                content = message["content"]
                if content.get("name") != "stderr":
                    texts[index] += content.get("text", "") + content.get("evalue", "")

            kernel.execute_interactive(cell, timeout=120, output_hook=collect)
    assert TORCHS_CHATTER.sub("", texts[1]) == "hello\nhello\n[10, 5]\n"
    assert "Rank 0 raised ZeroDivisionError" in texts[2] and "return base // d" in texts[2]


@pytest.mark.gpu
def test_spawn_after_the_caller_has_used_cuda():
    torch.ones(1, device="cuda")
    results = spawn(lambda: (dist.get_backend_config(), torch.ones(1).cuda().item()), 1)
    assert results == [("cuda:nccl", 1)]
