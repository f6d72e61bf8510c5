"""Seconds for a roll call of N simulated ranks, which share one connection to a real store."""

import sys
import time

import torch.distributed as dist

from mlenv import env
from mlenv.core import RELEASE, wire
from mlenv.core.waiting import Deadline
from mlenv.rendezvous import hosting, protocol
from mlenv.rendezvous.collector import Collector
from mlenv.rendezvous.protocol import CHECK_INS, Admission, CheckIn, Go, Readiness
from mlenv.rendezvous.roster import Roster

size, port = int(sys.argv[1]), env.get_random_port()
ranks = [
    CheckIn(
        launch_id="",
        is_whole_launch=False,
        rank=rank,
        world_size=size,
        host=f"node{rank // 8}",
        pid=rank,
        machine="",
        node="",
        address="",
        rank_origin="",
        size_origin="",
        torch_version="",
        milliseconds_left=600_000,
        release=RELEASE,
        timeout=0.0,
        trial_address="",
        trial_port=0,
        gpus="",
        last_nonce="",
    )
    for rank in range(size)
]
collector = Collector(
    hosting.serve("127.0.0.1", port), Roster(ranks[0], {}), Deadline(600), where="here"
)
store = dist.TCPStore("127.0.0.1", port)

start = time.perf_counter()
collector.start()
numbers = []
for me in ranks:
    protocol.peek(store, protocol.NOTICE, protocol.Notice)
    numbers.append(CHECK_INS.post(store, me))
for me, number in zip(ranks, numbers, strict=True):
    nonce = wire.decode(store.get(CHECK_INS.answer_key(number)), Admission).nonce
    protocol.confirmations(nonce).post(store, Readiness(me.rank, "gloo", "cpu", ""))
for _ in ranks:
    assert wire.decode(store.get(protocol.verdict_key(nonce)), Go)
print(time.perf_counter() - start)
collector.thread.join(10)
