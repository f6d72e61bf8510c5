import os
import sys
import time

print("pid", os.getpid(), file=sys.stderr)
while not os.path.exists("go"):
    time.sleep(0.01)
for _ in range(10**6):
    print("x" * 1000)
