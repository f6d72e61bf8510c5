"""few_ports.py RANK PORT TIMES HOST: a rank comes alone, where a random port is often PORT.

Run it in network and host-name namespaces of its own.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from mlenv import RendezvousError, env

rank, port, times = map(int, sys.argv[1:4])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
subprocess.run(["ip", "address", "add", "192.0.2.1", "dev", "lo"], check=True)
socket.sethostname("192.0.2.1")  # not loopback, so the interface trial listens too
Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40011")
if rank == 0:  # or its own connections would use the ports up
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=sys.argv[4], MASTER_PORT=str(port))

for _ in range(times):
    try:
        env.init(rendezvous_timeout=0.3)
    except RendezvousError as error:
        print(error)
if rank:
    socket.create_server(("", port)).close()
