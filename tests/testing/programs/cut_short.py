"""A user's test, whose rank is ended while it saves its coverage."""

import gc
import os

import coverage
import pytest

from mlenv import SpawnError
from mlenv.testing import run_distributed_test


def save_half(measuring):
    data = measuring.get_data()
    data.add_lines({"library.py": [1]})
    os.truncate(data.data_filename(), 8192)
    os._exit(7)


def cut_short():
    coverage.Coverage.save = save_half


def test_cut_short():
    with pytest.raises(SpawnError, match="7"):
        run_distributed_test(cut_short, world_size=1)
    gc.collect()
