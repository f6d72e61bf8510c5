"""Who may use a link, and what a lone process loads of all this."""

import socket

from support import eventually

from mlenv.job.link import Link
from mlenv.job.listener import WELCOME, Hello, Listener


def test_a_link_with_another_token_or_rank_is_not_taken():
    listener = Listener("127.0.0.1", 2, lambda: True)
    answers = []
    for token, rank in [("other", 1), (listener.token, 2), *[(listener.token, 0)] * 2]:
        with socket.create_connection(("127.0.0.1", listener.port), 10) as connection:
            Link(connection, ()).send(Hello(token, rank, "host", 1, False))
            connection.settimeout(30)
            answers.append(connection.recv(1))
    listener.close()
    (peer,) = listener.peers
    peer.socket.close()
    assert answers == [b"", b"", WELCOME, b""]
    assert peer.hello.rank == 0


def test_a_send_that_times_out_breaks_the_link_at_both_ends():
    ours, theirs = (Link(end, [Hello]) for end in socket.socketpair())
    ours.socket.settimeout(0.01)
    for _ in range(500):  # more than the buffers hold, and nobody reads
        ours.send(Hello("x" * 1000, 0, "host", 1, False))
    assert ours.receive() is None
    eventually(lambda: theirs.receive() is None, 10)


def test_a_lone_init_loads_only_the_heart(processes):
    source = """
        import sys
        from mlenv import env

        with env.init():
            env.get_rank(), env.get_device()
        env.reset()
        print(*{name.split(".")[1] for name in sys.modules if name.startswith("mlenv.")})
    """
    loaded = set(processes.python(source).succeeds().split())
    assert loaded == {"core", "detection", "registry", "runtime", "env", "errors"}
