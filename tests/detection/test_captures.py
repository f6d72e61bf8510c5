import os
from collections import defaultdict

import pytest
from support import TESTS, capture

from mlenv import env

# Its variables equal those of rank 0 of a real step; only init()'s waiting message can help.
INDISTINGUISHABLE = "srun-pty-shell-n4"
NAMES = sorted({path.stem for path in (TESTS / "captures").glob("*.json")} - {INDISTINGUISHABLE})
# Hydra and Open MPI 5 do not number or count nodes. With -pmi-port Hydra gives no size either.
MAY_BE_UNKNOWN = {"openmpi": {"node_rank", "num_nodes"}, "hydra": {"node_rank", "num_nodes"}}


def resolved(name):
    return [(env.resolve(p["env"], p["hostname"]), p) for p in capture(name)]


@pytest.mark.parametrize("name", NAMES)
def test_identity_is_what_the_launcher_reported(name):
    for topology, process in resolved(name):
        expected = process["expect"]
        unknown = MAY_BE_UNKNOWN.get(expected["launcher"], set())
        if "PMI_PORT" in process["env"]:
            unknown = unknown | {"world_size"}
        for field in ("launcher", "rank", "world_size", "local_world_size", "num_nodes"):
            value = getattr(topology, field)
            assert value == expected[field] or (value is None and field in unknown), field


@pytest.mark.parametrize("name", NAMES)
def test_each_host_numbers_its_ranks_and_has_one_node_rank(name):
    by_host = defaultdict(list)
    for topology, process in resolved(name):
        by_host[process["hostname"]].append(topology)
    node_ranks = []
    for topologies in by_host.values():
        assert sorted(t.local_rank for t in topologies) == list(range(len(topologies)))
        (node_rank,) = {t.node_rank for t in topologies}
        node_ranks.append(node_rank)
    assert set(node_ranks) in ({None}, set(range(len(by_host))))


@pytest.mark.parametrize("name", NAMES)
def test_all_ranks_name_one_endpoint_among_their_hosts(name):
    pairs = resolved(name)
    hosts = {process["hostname"] for _, process in pairs}
    ((address, port),) = {(t.master_addr, t.master_port) for t, _ in pairs}
    assert address in hosts | {None} | ({"127.0.0.1"} if len(hosts) == 1 else set())
    if len(pairs) > 1 and (len(hosts) == 1 or "SLURM_JOB_ID" in pairs[0][1]["env"]):
        assert address and port
    if port and "MASTER_PORT" not in pairs[0][1]["env"]:
        assert 1024 <= port < 32768


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_the_live_registry_agrees_with_resolve(name):
    topology, process = resolved(name)[-1]
    os.environ.update(process["env"] | ({"PMI_FD": "999"} if "PMI_FD" in process["env"] else {}))
    assert env.topology() == topology
    assert (env.get_rank(), env.get_local_rank()) == (topology.rank, topology.local_rank)


def test_a_program_in_the_shell_of_srun_pty_looks_like_rank_0():
    ((topology, _),) = resolved(INDISTINGUISHABLE)
    assert (topology.rank, topology.world_size) == (0, 4)


def test_concurrent_steps_get_different_ports():
    first, second = (resolved(f"concurrent-steps-{step}")[0][0] for step in "ab")
    assert first.master_port != second.master_port
