import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import CLUSTER, TESTS, THREAD_FAILURE, WARM_PYTHON, Processes

from mlenv import env

# Torch looks up the name of every store connection. This keeps glibc from asking a name server.
os.environ["RES_OPTIONS"] = "attempts:0"
# There are more ranks than cores, so a spinning thread only takes another's time.
os.environ["OMP_WAIT_POLICY"] = "passive"
# `nohup` and a shell's `&` leave these ignored, and every process of a test would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# These start ranks or torch's compiler without the fixture `processes`.
SLOW_FILES = ("test_spawn.py", "test_values.py", "test_meshes.py", "test_compiling.py")
SLOW_FILES += ("test_without_marker.py",)


def pytest_addoption(parser):
    parser.addoption(
        "--cluster", action="store_true", help="run the cluster tests; a missing cluster fails them"
    )
    parser.addoption("--frameworks", action="store_true", help="run the tests of other frameworks")
    parser.addoption("--quick", action="store_true", help="run a tier that takes under a minute")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


def is_quick(item):
    """The tier has the tests that start no process, and a few whole jobs."""
    if item.get_closest_marker("quick"):
        return True
    if item.path.name in SLOW_FILES or item.get_closest_marker("distributed"):
        return False
    return not {"warm_python", "users_pytest"} & set(item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not item.config.getoption("--cluster"):
        pytest.skip("needs root, the test cluster and --cluster")
    if item.get_closest_marker("frameworks") and not item.config.getoption("--frameworks"):
        pytest.skip("needs the frameworks extra and --frameworks")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def thread_failures(item, output):
    return [] if item.get_closest_marker("breaks_a_thread") else THREAD_FAILURE.findall(output)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Covers this process and the ranks of its `spawn()`; `processes` checks the others."""
    report = yield
    if report.when == "call" and (failures := thread_failures(item, report.capstderr)):
        report.outcome, report.longrepr = "failed", "\n".join(failures)
    return report


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, clean_registry):
    """An empty directory in which `.env` counts, no launcher's variables, and a fresh registry."""
    saved = dict(os.environ)
    for name in ("MLENV_DOTENV", "PYTHON_DOTENV_DISABLED", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS"):
        os.environ.pop(name, None)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not request.node.get_closest_marker("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if request.node.get_closest_marker("shipped_default"):
        os.environ["SHIPPED_DEFAULT"] = "1"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        yield
    env.shutdown()
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture(scope="session")
def warm_python():
    """Most tests' time would go into importing torch."""
    client = Path(WARM_PYTHON)
    client.parent.mkdir(0o700)
    client.write_text(f"#!{sys.executable} -IS\n" + (TESTS / "warm/client.py").read_text())
    client.chmod(0o700)
    with socket.create_server(str(client.with_name("socket")), family=socket.AF_UNIX) as listener:
        command = [sys.executable, TESTS / "warm/server.py", str(listener.fileno()), client.parent]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        server = subprocess.Popen(command, env=variables, pass_fds=[listener.fileno()], **streams)
    yield
    server.communicate(timeout=60)
    shutil.rmtree(client.parent)


@pytest.fixture
def finalising(isolated):
    """For tests of how a process ends."""
    os.environ["WARM_FINALISE"] = "1"


@pytest.fixture
def processes(request, warm_python):
    started = Processes()
    yield started
    assert not thread_failures(request.node, started.end_all())


@pytest.fixture(scope="session")
def cluster_directory():
    """A cluster for each xdist worker, so that no two tests share nodes."""
    directory = f"/tmp/mlenv-test-{os.getpid()}"  # short, since it holds sockets
    yield directory
    subprocess.run([CLUSTER, "down"], env=os.environ | {"CLUSTER_DIR": directory}, timeout=90)


@pytest.fixture
def cluster(processes, cluster_directory):
    """Returns a function that starts a command on one of the test cluster's hosts."""
    os.environ["CLUSTER_DIR"] = cluster_directory
    subprocess.run([CLUSTER, "up"], check=True, timeout=90)
    yield lambda host, *command, **options: processes.start(
        CLUSTER, "run", host, *command, **options
    )
    subprocess.run([CLUSTER, "run", "login", "scancel", "--me"], check=True, timeout=30)
