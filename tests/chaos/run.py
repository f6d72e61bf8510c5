"""Runs a checkpointing job on the test cluster under random disturbances. Needs root.

Usage: run.py [SEEDS] [FIRST] [pytest's options]

A seed fixes the job and what is done to it when, but not how the processes race.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=50)
    parser.add_argument("first", type=int, nargs="?", default=0)
    options, for_pytest = parser.parse_known_args()
    os.environ["CHAOS_SEEDS"] = f"{options.first}:{options.first + options.seeds}"
    return pytest.main([str(Path(__file__).with_name("test_chaos.py")), "--cluster", *for_pytest])


if __name__ == "__main__":
    sys.exit(main())
