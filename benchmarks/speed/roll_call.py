"""Seconds for a roll call of N simulated ranks, which share one connection to a real store."""

import sys
import time

import torch.distributed as dist

from mlenv import env
from mlenv.core import RELEASE, wire
from mlenv.core.waiting import Deadline
from mlenv.rendezvous import hosting, protocol
from mlenv.rendezvous.collector import Collector
from mlenv.rendezvous.protocol import CHECK_INS, Admission, CheckIn, Go, Queue, Readiness

size, port = int(sys.argv[1]), env.get_random_port()
ranks = [
    CheckIn(
        "", False, rank, size, f"node{rank // 8}", rank, "", "", "", "", "", "", 600_000, RELEASE
    )
    for rank in range(size)
]
collector = Collector(hosting.serve("127.0.0.1", port), ranks[0], Deadline(600), "here", {})
store = dist.TCPStore("127.0.0.1", port)

start = time.perf_counter()
collector.start()
tickets = []
for me in ranks:
    protocol.peek(store, protocol.NOTICE, protocol.Notice)
    tickets.append(CHECK_INS.post(store, me))
for me, ticket in zip(ranks, tickets, strict=True):
    nonce = wire.decode(store.get(CHECK_INS.answer(ticket)), Admission).round
    Queue(protocol.round_prefix(nonce)).post(store, Readiness(me.rank, "gloo", "cpu", "", ""))
for _ in ranks:
    assert wire.decode(store.get(protocol.verdict_key(nonce)), Go)
print(time.perf_counter() - start)
collector.thread.join(10)
