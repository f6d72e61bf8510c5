"""Seconds for the watch's first look into a function of 10,000 lines, and into one of 1,000.

torch.compile writes such functions.
"""

import json
import sys
import time

from mlenv.job import calls


def look() -> float:
    start = time.process_time()
    calls.kind_of_call(sys._getframe(1))
    return time.process_time() - start


def seconds(lines: int) -> float:
    body = "    x = max(x, abs(x))\n" * lines
    names = {"look": look}
    exec(f"def call(x):\n{body}    return x.item() if x else look()", names)
    return names["call"](0)


print(json.dumps([min(seconds(lines) for _ in range(3)) for lines in (10_000, 1_000)]))
