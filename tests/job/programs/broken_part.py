"""broken_part.py PART RANK: that part of that rank's watch raises. All must still stop together."""

import itertools
import os
import sys
import time
from unittest import mock

import torch

from mlenv import env
from mlenv.job import (
    inquiries,
    lingering,
    long_waits,
    sampler,
    stall_report,
    status_socket,
    stop_requests,
    watch,
)
from mlenv.runtime import torch_private

PARTS = {
    "sampler": (sampler, "kind_of_call"),
    "stack": (sampler.Sampler, "stack"),
    "recorder": (torch_private, "recorded_collectives"),
    "counts": (torch_private, "collective_counts"),
    "answer": (watch.Watch, "answer"),
    "last-words": (watch.Watch, "last_status"),
    "report": (stall_report, "report"),
    "inquiries": (inquiries.Inquiries, "hear"),
    "waiter": (long_waits.Waiter, "tick"),
    "releases": (long_waits.Releases, "tick"),
    "activities": (lingering.LingerAnswers, "tick"),
    "socket": (status_socket, "accept"),
    "poll": (stop_requests.Requests, "poll"),
}
part, is_broken = sys.argv[1], env.get_rank() == int(sys.argv[2])


def fail(*_):
    raise ZeroDivisionError


def masked_sum(logits, mask):
    """Dynamo's code for this has a slice among its constants, which 3.11 cannot hash."""
    return logits[mask, :].sum()


def step_back(clock=itertools.count(10**9, -1000)):  # noqa: B008
    return next(clock)


if is_broken and part in PARTS:
    setattr(*PARTS[part], fail)
with env.init(timeout=60, stall_warning=0.6 if part in PARTS else 0) as ctx:
    if part == "clock":
        with mock.patch("time.monotonic", step_back):
            time.sleep(1)
    elif part == "compiled":
        compiled = torch.compile(masked_sum, backend="eager")
        arguments = torch.ones(2000, 500), torch.arange(2000) % 2 == 0
        compiled(*arguments)
        end = time.monotonic() + 3
        while time.monotonic() < end:
            compiled(*arguments)
    else:
        status_socket.ask([each for each in status_socket.local_ranks() if each.pid == os.getpid()])
        time.sleep(1.5 * (ctx.rank == 2))  # a stall, so that every part has work
        env.barrier()
    for step in itertools.count():
        with env.master_first():
            if (step, ctx.rank) == (3, 1):
                env.request_stop("enough")
        if env.should_stop(step):
            break
    print(f"stopped at {step}: {env.get_stop_reason()}")
