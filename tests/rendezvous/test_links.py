"""How ranks know each other from their last round."""

import time
from pathlib import Path

from support import eventually

from mlenv import env

TWO_ROUNDS = Path(__file__).with_name("programs") / "two_rounds.py"


def start_job(processes, port, rounds):
    ranks = [processes.rank(TWO_ROUNDS, r, 2, port, JOB="A", ROUNDS=rounds[r]) for r in (0, 1)]
    eventually(lambda: all("met A A" in process.output for process in ranks))
    return ranks


def test_a_rank_of_another_job_is_told_that_the_port_is_taken(processes):
    port = env.get_random_port()
    ours = start_job(processes, port, (2, 2))
    Path("go-1-0").touch()
    others = [processes.rank(TWO_ROUNDS, 1, size, port, JOB="B", ROUNDS=1) for size in (2, 3)]
    assert "port is held by another job" in others[1].fails()
    time.sleep(1)
    Path("go-1-1").touch()
    assert [process.succeeds() for process in ours] == ["met A A\n" * 2] * 2
    assert "port is held by another job" in others[0].fails()


def test_a_rank_does_not_join_another_job_that_has_taken_the_port(processes):
    port = env.get_random_port()
    _, second = start_job(processes, port, (2, 2))
    processes.rank(TWO_ROUNDS, 0, 2, port, JOB="B", ROUNDS=1)
    Path("go-1-1").touch()
    assert "another job" in second.fails()


def test_a_new_process_takes_the_place_of_one_that_has_ended(processes):
    port = env.get_random_port()
    staying, _ = start_job(processes, port, (2, 1))
    Path("go-1-0").touch()
    processes.rank(TWO_ROUNDS, 1, 2, port, JOB="new", ROUNDS=1).succeeds()
    assert staying.succeeds() == "met A A\nmet A new\n"
