import dataclasses
import pickle
import random

import pytest

from mlenv.core import RELEASE, wire
from mlenv.core.wording import name_ranks
from mlenv.rendezvous.membership import Standing, standing_of
from mlenv.rendezvous.protocol import CheckIn, Readiness, Withdrawal
from mlenv.rendezvous.roster import Roster


def arrival(rank, host="a", size=4, **changes):
    entry = CheckIn(
        launch_id="",
        is_whole_launch=False,
        rank=rank,
        world_size=size,
        host=host,
        pid=100 + rank,
        machine=host,
        node="",
        address="",
        rank_origin="",
        size_origin="",
        torch_version="",
        milliseconds_left=0,
        release=RELEASE,
        timeout=0.0,
        trial_address="",
        trial_port=0,
        gpus="",
        last_nonce="",
    )
    return dataclasses.replace(entry, **changes)


def roster_of(*arrivals, tasks_by_host=None):
    roster = Roster(arrivals[0], tasks_by_host or {})
    assert [roster.add(entry) for entry in arrivals] == [None] * len(arrivals)
    return roster


def test_ranges():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([9, 3, 4, 5, 6, 7, 1]) == "ranks 1, 3-7, 9"
    assert name_ranks(range(0, 10_000, 2)).endswith("22 and 4988 more")


def test_absent_ranks_come_with_their_hosts():
    roster = roster_of(
        arrival(0, "a.example"), arrival(3, "c"), tasks_by_host={"a": 1, "b": 2, "c": 1}
    )
    assert roster.missing() == "ranks 1-2 on b (2 of 4 have checked in)"


def test_local_ranks_are_counted_in_any_layout():
    rng = random.Random(7)
    for _ in range(200):
        hosts = rng.choices("abcd", k=rng.randint(2, 12))
        arrivals = [arrival(rank, host, len(hosts)) for rank, host in enumerate(hosts)]
        admissions = roster_of(*rng.sample(arrivals, len(hosts))).admissions("nonce")
        nodes = list(dict.fromkeys(hosts))
        for rank, host in enumerate(hosts):
            expected = (hosts[:rank].count(host), hosts.count(host), nodes.index(host), len(nodes))
            assert dataclasses.astuple(admissions[rank])[1:5] == expected


def test_machines_that_share_a_name_are_two_nodes():
    roster = roster_of(arrival(0, size=2), arrival(1, size=2, machine="clone"))
    assert roster.admissions("")[1].num_nodes == 2


@pytest.mark.parametrize(
    ("host", "second", "message"),
    [
        ("a", Readiness(1, "nccl", "cuda:0", "GPU-1"), "Ranks 0 and 1 on a both use GPU GPU-1"),
        ("a", Readiness(1, "gloo", "cpu", ""), "nccl on rank 0; gloo on rank 1"),
        ("a", Withdrawal(1, "gpu", "no GPU"), "Rank 1 on a (pid 101) cannot start: no GPU"),
        ("a", Readiness(1, "nccl", "cuda:0", "GPU-2"), None),
        ("b", Readiness(1, "nccl", "cuda:0", "GPU-1"), None),
    ],
)
def test_devices(host, second, message):
    roster = roster_of(arrival(0, size=2), arrival(1, host, size=2))
    assert roster.add_confirmation(Readiness(0, "nccl", "cuda:0", "GPU-1")) is None
    fault = roster.add_confirmation(second)
    assert message in fault.message if message else fault is None


@pytest.mark.parametrize(
    ("newcomer", "alive", "standing"),
    [
        (arrival(2, last_nonce="ours"), {0, 1, 2}, Standing.OURS),
        (arrival(2, last_nonce="theirs"), {0}, Standing.OTHER_JOB),
        (arrival(2, launch_id="another", is_whole_launch=True), {0}, Standing.OTHER_JOB),
        (arrival(1), {0, 1}, Standing.OTHER_JOB),  # whose old process is back
        (arrival(2), {0, 1, 2}, Standing.UNDECIDED),
        (arrival(2), {0, 1}, Standing.OURS),  # restarted
        (arrival(2, size=3), {0, 1}, Standing.OTHER_JOB),
        (arrival(2, size=3), {0}, Standing.OURS),  # and so told that the sizes differ
    ],
)
def test_who_belongs_to_a_second_roll_call(newcomer, alive, standing):
    roster = roster_of(arrival(0, last_nonce="ours"), arrival(1, last_nonce="ours"))
    assert standing_of(newcomer, roster, alive.__contains__) is standing


def test_another_release_is_refused():
    message = roster_of(arrival(0)).add(arrival(1, release="9.0.0")).message
    assert f"runs mlenv 9.0.0, which cannot meet mlenv {RELEASE}" in message


def test_only_well_formed_messages_are_decoded():
    good = wire.encode(arrival(1)).encode()
    assert wire.decode(good, CheckIn) == arrival(1)
    for bad in (
        pickle.dumps(arrival(1)),
        good + b" " * wire.SIZE_LIMIT,
        good.replace(b'"rank": 1', b'"rank": true'),
        good.replace(b'"rank": 1', b'"rank": -1'),
        good.replace(b'"rank"', b'"rang"'),
        good.replace(b"CheckIn", b"Fault"),
        *(b"", b"\xff", b"7", b'["CheckIn", 7]', b"[" * 10_000),
    ):
        assert wire.decode(bad, CheckIn) is None
