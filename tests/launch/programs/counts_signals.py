import os
import signal
import time


def note(number, _):
    os.write(1, f"got {signal.Signals(number).name}\n".encode())


for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), note)
print("pid", os.getpid())
while not os.path.exists("stop"):
    time.sleep(0.01)
