"""Interfaces, second networks, stores and file limits."""

import os
import socket
from pathlib import Path

import pytest
import torch
from support import PROBE, WARM_PYTHON, assert_layout, reports, script

from mlenv import ConfigError, env
from mlenv.runtime import interfaces

PROGRAMS = Path(__file__).with_name("programs")


def after(preamble):
    return script(f"{preamble}\nimport runpy; runpy.run_path({str(PROBE)!r})")


WITHOUT_LIBUV = PROGRAMS / "without_libuv.py"


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch always has libuv")
@pytest.mark.parametrize("variables", [{}, {"USE_LIBUV": "0"}])
def test_a_torch_without_libuv(processes, variables):
    program, port = WITHOUT_LIBUV, env.get_random_port()
    started = [processes.rank(program, rank, 2, port, PROBE, **variables) for rank in (0, 1)]
    assert [reports(process.succeeds())[0]["rank"] for process in started] == [0, 1]


@pytest.mark.parametrize("text", ["ib9", "^lo,docker"])
@pytest.mark.parametrize("others", [None, "lo"])
def test_a_bad_interface_is_named_on_every_rank(processes, text, others):
    port = env.get_random_port()
    for process in [
        processes.rank(PROBE, rank, 2, port, GLOO_SOCKET_IFNAME=name)
        for rank, name in enumerate((others or text, text))
    ]:
        message = process.fails().rpartition("Error: ")[2]
        assert f"GLOO_SOCKET_IFNAME={text} (from the environment)" in message
        assert socket.gethostname() in message and "lo" in message.partition("It has")[2]


@pytest.mark.parametrize(
    ("text", "is_usable"),
    [("l", True), ("=lo", True), ("^lo", True), ("=l", False), ("ib9", False)],
)
def test_nccls_interfaces_are_matched_as_nccl_does(text, is_usable):
    os.environ["NCCL_SOCKET_IFNAME"] = text
    try:
        interfaces.check_named(os.environ, str, gloo=False, nccl=True)
    except ConfigError as error:
        assert not is_usable and f"NCCL_SOCKET_IFNAME={text}" in str(error)
    else:
        assert is_usable


def limited(soft, hard):
    return after(f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))")


def test_the_soft_limit_on_files_is_raised(processes):
    program, port = limited(24, 1024), env.get_random_port()
    started = [processes.rank(program, rank, 12, port) for rank in range(12)]
    assert len(reports("".join(process.succeeds() for process in started))) == 12


@pytest.mark.parametrize("rank", [0, 1])
def test_too_low_a_hard_limit_is_said_at_once(processes, rank):
    process = processes.rank(limited(1024, 1024), rank, 1100, env.get_random_port())
    assert (
        "With 1100 ranks" in process.fails() and "allows it 1024 (`ulimit -Hn`)" in process.output
    )


@pytest.mark.cluster
def test_a_master_on_loopback_is_suspected_by_both_sides(cluster):
    job = {"WORLD_SIZE": 2, "MASTER_PORT": 20003, "MLENV_RENDEZVOUS_TIMEOUT": 2}
    for process in [
        cluster(host, WARM_PYTHON, PROBE, variables=job | {"RANK": rank, "MASTER_ADDR": address})
        for rank, (host, address) in enumerate((("node01", "127.0.0.1"), ("node02", "node01")))
    ]:
        assert "listens on loopback only" in process.fails()


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("is_connected", "named", "used"),
    [(False, {}, "eth0"), (True, {}, None), (False, {"GLOO_SOCKET_IFNAME": "eth0"}, "eth0")],
)
def test_host_names_on_a_second_network(cluster, is_connected, named, used):
    """Each node's own name is on 10.78, which the peers can reach only if `is_connected`."""

    def shell(host, line):
        cluster(host, "sh", "-ec", line).succeeds()

    nodes = {"node01": "10.78.0.1", "node02": "10.78.0.2"}
    try:
        for host, address in nodes.items():
            kind = (
                "link eth0 type macvlan mode bridge" if is_connected else "type veth peer name end"
            )
            shell(host, f"ip link add second {kind}; ip addr add {address}/24 dev second")
            shell(host, f"ip link set second up; echo {address} {host} >/etc/hosts")
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 20004, **named}
        started = [
            cluster(host, WARM_PYTHON, PROBE, variables=job | {"RANK": rank})
            for rank, host in enumerate(nodes)
        ]
        found = assert_layout("".join(process.succeeds() for process in started), "12")
    finally:
        for host in nodes:
            cluster(host, "ip", "link", "delete", "second").wait()
    assert [report["interface"] for report in found] == [used] * 2
