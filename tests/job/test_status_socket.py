"""How long `mlenv status` listens."""

import os
import selectors
import threading
import time

from mlenv.job import status_socket
from mlenv.job.links import Member
from mlenv.job.status import State, Status


def test_answers_are_awaited_for_as_long_as_they_keep_coming():
    """As those of thousands of ranks do, through one coordinator."""
    member = Member(f"slow{os.getpid()}", rank=0, size=50)
    selector = selectors.DefaultSelector()
    has_surveyed = threading.Event()

    def survey(_):
        for rank in range(1, member.size):
            time.sleep(0.1)
            server.tell(Status(rank, state=State.RUNS))
        has_surveyed.set()

    def serve():
        while not has_surveyed.is_set() and (ready := selector.select(30)):
            for key, _ in ready:
                key.data()

    server = status_socket.StatusServer(selector, lambda: Status(0, state=State.RUNS), survey)
    server.listen(status_socket.Address.of(member.world, 0, member.size, os.getpid(), ""))
    serving = threading.Thread(target=serve)
    serving.start()
    ours = [address for address in status_socket.local_ranks() if address.world == member.world]
    statuses = status_socket.ask(ours)[member.world].statuses
    serving.join(60)
    server.close()
    assert [status.state for status in statuses.values()] == [State.RUNS] * member.size
