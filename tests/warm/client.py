"""Stands in for `python`: has the server run a script, passes on signals, and ends as it does."""

import json
import os
import signal
import socket
import sys

connection = socket.socket(socket.AF_UNIX)
connection.connect(os.path.join(os.path.dirname(sys.argv[0]), "socket"))
inherited = [n for n in range(64) if n != connection.fileno() and os.path.exists(f"/dev/fd/{n}")]
socket.send_fds(connection, [b"."], inherited)
request = [os.getpid(), inherited, os.getcwd(), dict(os.environ), sys.argv[1:]]
connection.sendall(json.dumps(request).encode() + b"\n")

replies = connection.makefile()
pid = int(replies.readline())
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda received, _: os.kill(pid, received))
status = int(replies.readline() or 99)
if status < 0:
    if status != -signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
