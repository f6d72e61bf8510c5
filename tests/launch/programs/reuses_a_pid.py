"""In a namespace of its own: gives an ended rank's id to a stranger, and then fails the job."""

import os
import subprocess
import time
from pathlib import Path

RANK = """
import os, pathlib, subprocess, sys, time
if os.environ["RANK"] == "1":
    subprocess.Popen(["sleep", "0.2"])
    print(os.getpid())
    sys.exit()
while not os.path.exists("fail"):
    time.sleep(0.02)
sys.exit(3)
"""

assert os.getpid() == 1
Path("rank.py").write_text(RANK)
command = ["mlenv", "run", "-n2", "rank.py"]
job = subprocess.Popen(command, stdout=subprocess.PIPE)
pid = int(job.stdout.readline())
os.wait()  # for the rank's orphan
time.sleep(2)
Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
stranger = subprocess.Popen(["sleep", "600"], start_new_session=True)
Path("fail").touch()
print("facts", stranger.pid == pid, job.wait(60), stranger.poll())
