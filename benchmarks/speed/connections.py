"""connections.py N: seconds for attaching, a stall report and `mlenv status`, with N ranks.

This process is the one coordinator, with a real monitor. A few children play the other ranks: each
of those links as a real one does, with a connection of its own, and then gives a made-up status.
For each part it prints the seconds of the clock, and then those of this process's CPU time.
"""

import contextlib
import io
import json
import multiprocessing
import os
import resource
import selectors
import statistics
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import get_args

import torch.distributed as dist

from mlenv import env
from mlenv.cli import status
from mlenv.job import messages
from mlenv.job.channels import TICK
from mlenv.job.link import Link
from mlenv.job.links import Links, Member
from mlenv.job.monitor import Monitor
from mlenv.job.status import CollectiveId, State, Status, Wait
from mlenv.job.watched import Watched
from mlenv.runtime.options import NO_LIMITS

SIZE = int(sys.argv[1])
COORDINATOR = SIZE - 1  # the last rank has no backup. It never joins the others' collective.
PLAYERS = 4
JOB = f"connections-{os.getpid()}"
PORT = env.get_random_port()
WAIT = Wait("all_reduce", 120.0, is_certain=True, collective=CollectiveId("nccl", "0", 7))


def linked(rank: int, store: dist.Store) -> Links:
    links = Links(Member(JOB, rank, SIZE, master=COORDINATOR, is_on_one_host=True))
    links.connect(lambda: store, is_store_fresh=True)
    return links


def status_of(rank: int) -> Status:
    return Status(rank, f"node{rank // 8}", rank + 1, State.WAITS, "train.py:40", wait=WAIT)


def play(ranks: range, orders: Connection) -> None:
    """Be these ranks. Say when they have a store, are linked, and have had a stall's verdict."""
    orders.recv()
    store = dist.TCPStore("127.0.0.1", PORT)
    orders.send(None)
    orders.recv()
    sockets = {rank: linked(rank, store).coordinators[COORDINATOR] for rank in ranks}
    orders.send(None)
    links = {rank: Link(socket, get_args(messages.ToRank)) for rank, socket in sockets.items()}
    selector = selectors.DefaultSelector()
    selector.register(orders, selectors.EVENT_READ)
    for rank, link in links.items():
        selector.register(link.socket, selectors.EVENT_READ, rank)
    unsettled: set[int] = set()
    while True:
        for key, _ in selector.select():
            if key.fileobj is orders:
                message = orders.recv()
                unsettled = set(ranks)
                for link in links.values():
                    link.send(message)
                continue
            for message in links[key.data].receive():
                answer(links[key.data], key.data, message)
                if isinstance(message, messages.Settled):
                    unsettled.remove(key.data)
                    if not unsettled:
                        orders.send(None)


def answer(link: Link, rank: int, message: messages.ToRank) -> None:
    if isinstance(message, messages.Inquiry):
        link.send(messages.Answer(message.number, status_of(rank), called=WAIT.operation))
    elif isinstance(message, messages.SurveyQuestion):
        link.send(messages.SurveyAnswer(message.asker, status_of(rank)))


def start_player(ranks: range) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    forking = multiprocessing.get_context("fork")
    forking.Process(target=play, args=(ranks, theirs), daemon=True).start()
    return ours


def order(message: object = None) -> None:
    for player in players:
        player.send(message)


def await_players() -> None:
    for player in players:
        assert player.poll(120)
        player.recv()


def attach() -> None:
    order()
    links = linked(COORDINATOR, server)
    watched = Watched(threading.main_thread(), JOB, local_rank=0)
    cleanup.callback(Monitor(links, watched, NO_LIMITS).close, None)
    await_players()


def stall() -> None:
    """All raise the alarm at once, as ranks in one collective do."""
    order(messages.Alarm(messages.Trouble.STALL, WAIT.seconds, WAIT.collective))
    await_players()


def ask_for_status() -> None:
    """Without the start of an interpreter, which would hide how the cost grows."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        status.main(JOB, as_json=False)
    assert f"The others wait for rank {COORDINATOR}." in shown.getvalue(), shown.getvalue()


def cost_of(work: Callable[[], None]) -> tuple[float, float]:
    clock = time.perf_counter()
    cpu = time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - cpu


def median_cost_of(work: Callable[[], None]) -> list[float]:
    costs = []
    for _ in range(5):
        order(messages.Recovered())  # or a second stall would be no news
        time.sleep(2 * TICK)
        costs.append(cost_of(work))
    return [statistics.median(column) for column in zip(*costs, strict=True)]


_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4 * SIZE + 1024), most_files))
players = [start_player(range(first, COORDINATOR, PLAYERS)) for first in range(PLAYERS)]
server = dist.TCPStore("127.0.0.1", PORT, is_master=True, wait_for_workers=False)
order()
await_players()
with contextlib.ExitStack() as cleanup:
    found = {
        "attaching": cost_of(attach),
        "a stall report": median_cost_of(stall),
        "`mlenv status`": median_cost_of(ask_for_status),
    }
print(json.dumps(found))
