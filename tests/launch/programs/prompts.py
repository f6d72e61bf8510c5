import os
import sys

import tqdm

if os.environ["RANK"] == "0":
    answer = sys.stdout.isatty(), os.get_terminal_size().columns
    breakpoint()
    for _ in tqdm.trange(2, mininterval=0):
        input()
