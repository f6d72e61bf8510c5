"""Slurm's compressed lists: hosts (`node[01-03,07]`) and task counts (`3(x2),1`).

A list is counted before it is expanded, so one of a billion nodes is refused at once.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from mlenv.core.fields import T, is_digits, parse_host

MOST_NODES = 100_000
_MOST_BRACKETS = 100  # in one name

_BRACKETS = r"\[([^\[\]]*)\]"
_ENTRY = r"(?:\[[^\[\]]*\]|[^,\s])+"  # up to a comma or a blank that is not in brackets
_COUNT = r"(?P<tasks>[0-9]{1,19})(?:\(x(?P<nodes>[0-9]{1,19})\))?"


class _Range(NamedTuple):
    """`01-03`, or a single number."""

    first: int
    last: int
    width: int  # that the numbers are padded to


class _Pattern(NamedTuple):
    """`rack[1-2]n[01-03,07]`: the texts around the brackets, and the ranges in each pair."""

    texts: list[str]
    brackets: list[list[_Range]]

    def size(self) -> int:
        sizes = (sum(each.last - each.first + 1 for each in ranges) for ranges in self.brackets)
        return math.prod(sizes)

    def hosts(self) -> Iterator[str]:
        choices = [_numbers(ranges) for ranges in self.brackets]
        for combination in itertools.product(*_in_slurms_order(choices)):
            numbers = _in_slurms_order(list(combination))  # which restores the written order
            pairs = itertools.zip_longest(self.texts, numbers, fillvalue="")
            yield "".join(text + number for text, number in pairs)


def _numbers(ranges: list[_Range]) -> list[str]:
    return [str(n).zfill(each.width) for each in ranges for n in range(each.first, each.last + 1)]


def _in_slurms_order(brackets: list[T]) -> list[T]:
    """Return the slowest first. The last bracket counts fastest, then the others from the left."""
    return [*reversed(brackets[:-1]), *brackets[-1:]]


def _bad_nodelist(reason: str) -> ValueError:
    return ValueError(
        f"is not a Slurm node list: {reason}. "
        "Leave the variable as Slurm set it, or name the master in MASTER_ADDR"
    )


def _parse_range(text: str) -> _Range:
    first, dash, last = text.partition("-")
    if not dash:
        last = first
    if not (is_digits(first) and is_digits(last) and int(first) <= int(last)):
        raise _bad_nodelist(f"{text[:40]!r} is not a number or a rising range")
    return _Range(int(first), int(last), len(first))


def _parse_pattern(entry: str) -> _Pattern:
    pieces = re.split(_BRACKETS, entry)  # outside and inside the brackets, in turns
    texts = pieces[::2]
    insides = pieces[1::2]
    if any("[" in text or "]" in text for text in texts):
        raise _bad_nodelist("its brackets do not pair up")
    if len(insides) > _MOST_BRACKETS:
        raise _bad_nodelist(f"a name has over {_MOST_BRACKETS} ranges")
    brackets = [[_parse_range(text) for text in inside.split(",")] for inside in insides]
    return _Pattern(texts, brackets)


def hosts(nodelist: str) -> Iterator[str]:
    """Yield the hosts in the order of `scontrol show hostnames`."""
    patterns = [_parse_pattern(entry) for entry in re.findall(_ENTRY, nodelist)]
    if not patterns:
        raise _bad_nodelist("it names no host")
    if sum(pattern.size() for pattern in patterns) > MOST_NODES:
        raise _bad_nodelist(f"it names over {MOST_NODES:,} hosts")
    for pattern in patterns:
        yield from pattern.hosts()


def first_host(nodelist: str) -> str:
    host = next(hosts(nodelist))
    try:
        return parse_host(host)
    except ValueError:
        raise _bad_nodelist(f"{host[:80]!r} is not a host name") from None


def position_of(host: str, nodelist: str) -> int | None:
    """Return the place of `host` in the list, if it is there."""
    for position, candidate in enumerate(hosts(nodelist)):
        if candidate == host:
            return position
    return None


def task_counts(text: str) -> list[int]:
    """Return the number of tasks on each node: `[3, 3, 1]` for `3(x2),1`."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(_COUNT, part)
        if match is None:
            raise ValueError("is not a list of task counts like 3(x2),1. Leave it as Slurm set it")
        nodes = int(match["nodes"] or 1)
        if len(counts) + nodes > MOST_NODES:
            raise ValueError(f"counts over {MOST_NODES:,} nodes. Leave it as Slurm set it")
        counts += [int(match["tasks"])] * nodes
    return counts


def tasks_on_node(text: str, node: int) -> int:
    """Return the entry for `node` in a list of task counts."""
    counts = task_counts(text)
    if node >= len(counts) or counts[node] == 0:
        raise ValueError(f"gives node {node} no tasks. Leave it and SLURM_NODEID as Slurm set them")
    return counts[node]
