"""What a seed stands for: a kind of job, and what happens to its nodes when."""

import random
from typing import NamedTuple

HOSTS = ("node01", "node02", "node03")  # the first serves the nodes' store
SECONDS_A_STEP = 0.05
SECONDS_TO_START = 8


class Job(NamedTuple):
    weight: int
    flags: str
    min_nodes: int
    first_nodes: int  # how many are started at first
    fault: str = ""  # of a bad node: the flag of checkpoints.py that names it
    extra_steps: int = 0


_SPARE = "--nnodes=2 --rdzv-backend=c10d --max-restarts=9"
_PAST_JOIN_TIMEOUT = 160  # steps, which a spare must outwait
JOBS = {
    "any number": Job(5, "--nnodes=1:3 --max-restarts=9", 1, 2),
    "two or three": Job(3, "--nnodes=2:3 --max-restarts=9", 2, 3),
    "range without restarts": Job(1, "--nnodes=1:3", 1, 2),
    "two and a spare": Job(2, _SPARE, 2, 3, extra_steps=_PAST_JOIN_TIMEOUT),
    "a bad node": Job(3, "--nnodes=2:3 --max-restarts=9", 2, 3, fault="--bad-host"),
    "a bad node and a spare": Job(2, _SPARE, 2, 3, fault="--bad-host"),
    "a node that hangs": Job(3, "--nnodes=2:3 --max-restarts=9", 2, 3, fault="--hung-host"),
    "numbered": Job(2, "--nnodes=3 --node-rank={number} --max-restarts=9", 3, 3),
    "numbered without restarts": Job(1, "--nnodes=2 --node-rank={number}", 2, 2),
}
ACTIONS = {"join": 5, "leave": 3, "kill": 3, "kill a rank": 2, "stop": 3, "warn": 1}


class Action(NamedTuple):
    time: float
    name: str
    host: str
    to_all: bool = False  # to every process of the node, as a scheduler signals
    seconds: float = 0  # of a stop


class Scenario(NamedTuple):
    job: str
    flags: str
    ranks: dict[str, int]
    arguments: list[str]
    actions: list[Action]
    bad_host: str | None


def draw(seed):
    chance = random.Random(seed)
    (kind,) = chance.choices(list(JOBS), [job.weight for job in JOBS.values()])
    job = JOBS[kind]
    hosts = HOSTS[: job.first_nodes] if kind.startswith("numbered") else HOSTS
    steps = chance.randint(20, 80) + job.extra_steps
    arguments = [
        f"--steps={steps}",
        f"--stop-on={chance.choice(['SIGUSR1,SIGTERM', 'SIGUSR1,SIGTERM', 'SIGUSR1'])}",
        f"--shard={chance.choice([0, 0, 1, 3])}",
    ]
    bad_host = chance.choice(HOSTS[1:]) if job.fault else None
    if bad_host:
        arguments.append(f"{job.fault}={bad_host}")

    actions = [Action(0, "join", HOSTS[0])]
    for host in hosts[1 : job.first_nodes]:
        actions.append(Action(chance.uniform(0, 0.5), "join", host))
    span = (
        SECONDS_TO_START + steps * SECONDS_A_STEP
    )  # from the first meeting to about the job's end
    if bad_host:
        span += 2 * SECONDS_TO_START  # for its two attempts
    for name in chance.choices(list(ACTIONS), list(ACTIONS.values()), k=chance.randint(2, 6)):
        # The store's node is not started again, which would begin another job.
        spares_store = name == "join" or (name in ("leave", "kill") and chance.random() < 0.85)
        host = chance.choice(hosts[1:] if spares_store else hosts)
        when = chance.uniform(0.5, span)
        actions.append(Action(when, name, host, chance.random() < 0.5, chance.uniform(0.2, 5)))
        if name == "kill" and host != HOSTS[0] and chance.random() < 0.6:
            actions.append(Action(when + chance.uniform(0.2, 3), "join", host))
    ranks = {host: chance.choice([1, 1, 2]) for host in hosts}
    return Scenario(kind, job.flags, ranks, arguments, sorted(actions), bad_host)
