"""Imports torch once, and forks a process for each program that `client.py` asks for.

The process takes the client's descriptors, environment, directory and cluster host. It has not
imported mlenv, and is killed if the client is. After its exit handlers it skips the interpreter's
finalisation, which takes half a second, unless WARM_FINALISE is set.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import warnings
from pathlib import Path


def serve(listener, directory):
    """Return a request, but only in the process that is to run it."""
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        import torch._dynamo  # noqa: F401  # an optimizer loads it

        gc.freeze()
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 64)
            request = json.loads(connection.makefile().readline())
            if (pid := os.fork()) == 0:
                connection.close()
                return descriptors, *request
            Path(directory, f"pid-of-{request[0]}").write_text(str(pid))
            watch(pid, connection, descriptors)
        connection.close()
    os._exit(0)


def watch(pid, connection, descriptors):
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(b"%d\n" % pid)
        threading.Thread(target=kill_after, args=(connection, pid), daemon=True).start()
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def kill_after(connection, pid):
    with contextlib.suppress(OSError):
        connection.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def become(descriptors, client, numbers, directory, environ, arguments):
    os.setsid()
    for kind in ("net", "uts", "mnt"):
        if os.readlink(f"/proc/{client}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(f"/proc/{client}/ns/{kind}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 200) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environ)
    sys.modules["torch.distributed"].set_debug_level_from_env()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings._processoptions(filter(None, environ.get("PYTHONWARNINGS", "").split(",")))
    gc.enable()
    sys.argv[:] = arguments
    sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
    sys.path[:0] = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))


def run_without_finalising():
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code or 0
    except Exception as error:
        status, sys.last_value = 1, error
        sys.excepthook(type(error), error, error.__traceback__)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status if isinstance(status, int) else 1)


become(*serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
if "WARM_FINALISE" in os.environ:
    atexit.register(gc.unfreeze)  # or triton reports all that is frozen as leaked
    script_globals = runpy.run_path(sys.argv[0], run_name="__main__")
else:
    run_without_finalising()
