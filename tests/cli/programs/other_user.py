"""As another user: what `mlenv status JOB` says, and what the sockets themselves give."""

import os
import socket
import sys

from mlenv.cli import main, status
from mlenv.job.status_socket import local_ranks

addresses = [address for address in local_ranks() if address.job == sys.argv[1]]
main(["status", "--json", sys.argv[1]])
os.setuid(65534)
assert status
print("status", main(["status", sys.argv[1]]))
for address in addresses:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(str(address))
        print("got", connection.recv(100))
