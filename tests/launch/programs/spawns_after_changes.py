"""Changes what a child inherits between two calls of `spawn()`."""

import os
import resource

import torch

import mlenv


class Own:
    class Inner: ...


def look():
    torch.save([Own(), Own.Inner(), look], "saved.pt")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    return os.umask(0), limits, os.sched_getaffinity(0), Own()


mlenv.spawn(int, 1)
os.umask(0o057)
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600))
os.sched_setaffinity(0, cpus := {max(os.sched_getaffinity(0))})
((*seen, own),) = mlenv.spawn(look, 1)
assert seen == [0o057, (500, 600), cpus] and type(own) is Own, seen
own, inner, function = torch.load("saved.pt", weights_only=False)
assert (type(own), type(inner), function) == (Own, Own.Inner, look)
