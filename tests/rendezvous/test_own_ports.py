"""A master's port may be one that the system gives out at random. No socket of ours may keep it."""

from pathlib import Path

import pytest
from support import PYTHON

pytestmark = pytest.mark.cluster  # for root, and `ip`
ALONE = ("unshare", "--net", "--uts", PYTHON, Path(__file__).with_name("programs") / "few_ports.py")


# Linux gives odd ports to listeners, and even ones to connections.
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_masters_other_listeners_leave_it_its_port(processes, host):
    output = processes.start(*ALONE, 0, 40001, 12, host).succeeds()
    assert output.count("Gave up after") == 12, output  # a taken port is refused in other words


def test_a_rank_that_dials_itself_leaves_the_port_free(processes):
    output = processes.start(*ALONE, 1, 40002, 6, "127.0.0.1").succeeds()  # it binds the port last
    assert output.count("Gave up after") == 6, output
