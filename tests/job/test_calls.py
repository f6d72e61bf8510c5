"""Which call a blocked thread stands in, on this Python's instructions."""

import sys
import threading
import types

import pytest
import torch.distributed as dist
from support import eventually

from mlenv.job import calls
from mlenv.job.calls import Call


class Work(dist.Work):
    """Its `wait` is native and blocks, as a real one's."""


class Other:
    """Gets the same `wait`, but has nothing to do with a group."""


def seen(function, *arguments):
    """Tell whether the watch takes the call that `function` blocks in for a group's."""
    lock = threading.Lock()
    lock.acquire()
    Work.wait = Other.wait = staticmethod(lock.acquire)
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()

    def kind():
        frame = sys._current_frames()[thread.ident]
        is_there = (
            frame.f_code is function.__code__ and calls.kind_of_call(frame) is Call.NAMED_WAIT
        )
        return is_there and [calls.is_about_a_group(frame)]

    try:
        return eventually(kind, 10)[0]
    finally:
        lock.release()
        thread.join(10)


def holder(thing):
    return types.SimpleNamespace(one=thing, several=[thing], named={"a": thing})


def by_name(thing, _):
    thing.wait()


def with_arguments(thing, _):
    thing.wait(bool(len([1, 2])), timeout=30 * (1 + 1))


def by_attribute(_, held):
    held.one.wait()


def by_index(_, held):
    several = held.several
    index = 0
    several[index].wait()


def by_key(_, held):
    held.named["a"].wait()


def in_a_loop(_, held):
    for each in held.several:
        each.wait()


@pytest.mark.parametrize(
    "function", [by_name, with_arguments, by_attribute, by_index, by_key, in_a_loop]
)
@pytest.mark.parametrize(("kind", "verdict"), [(Work, True), (Other, False)])
def test_the_objects_type_decides(function, kind, verdict):
    thing = kind()
    assert seen(function, thing, holder(thing)) is verdict


def test_an_object_that_only_running_code_could_find_is_left_to_the_recorder():
    def from_a_call(make):
        make(max(1, 2), 3).wait()

    assert not seen(from_a_call, lambda *_: Work())
