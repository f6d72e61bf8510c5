"""Slurm's compressed lists."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mlenv.core.fields import is_digits, parse_host

# Slurm's compressed lists: hosts (`node[01-03,07]`) and task counts (`3(x2),1`).
# Nothing is expanded up front, so a range of a billion hosts costs no more than one host.

# First number, last number, and the width that both are padded to.
Span = tuple[int, int, int]
# The text before each pair of brackets with the spans inside it, then the text after them.
Pattern = tuple[list[tuple[str, list[Span]]], str]

_MOST_BRACKETS = 100


def _bad_nodelist(reason: str) -> ValueError:
    return ValueError(
        f"is not a Slurm node list: {reason}. "
        "Leave the variable as Slurm set it, or name the master in MASTER_ADDR"
    )


def _parse_spans(text: str) -> list[Span]:
    spans = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not (is_digits(first) and is_digits(last) and int(first) <= int(last)):
            raise _bad_nodelist(f"{part[:40]!r} is not a number or a rising range")
        spans.append((int(first), int(last), len(first)))
    return spans


def _parse_nodelist(nodelist: str) -> list[Pattern]:
    patterns = []
    # An unpaired bracket becomes part of a name here, and is refused below.
    for entry in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", nodelist):
        pieces = re.split(r"\[([^\[\]]*)\]", entry)
        literals, ranges = pieces[::2], pieces[1::2]
        if any("[" in literal or "]" in literal for literal in literals):
            raise _bad_nodelist("its brackets do not pair up")
        if len(ranges) > _MOST_BRACKETS:
            raise _bad_nodelist(f"a name has over {_MOST_BRACKETS} ranges")
        groups = [(literals[index], _parse_spans(text)) for index, text in enumerate(ranges)]
        patterns.append((groups, literals[-1]))
    if not patterns:
        raise _bad_nodelist("it names no host")
    return patterns


def _combinations(
    groups: list[tuple[str, list[Span]]], order: list[int]
) -> Iterator[dict[int, str]]:
    """Yield the text of each group, for every combination. The first in `order` counts slowest."""
    if not order:
        yield {}
        return
    prefix, spans = groups[order[0]]
    for first, last, width in spans:
        for number in range(first, last + 1):
            for rest in _combinations(groups, order[1:]):
                yield {order[0]: prefix + str(number).zfill(width), **rest}


def hosts(nodelist: str) -> Iterator[str]:
    """Yield the hosts in the order of `scontrol show hostnames`."""
    for groups, suffix in _parse_nodelist(nodelist):
        # In Slurm the last bracket counts fastest, then the others from the left.
        order = [*reversed(range(len(groups) - 1)), len(groups) - 1] if groups else []
        for parts in _combinations(groups, order):
            yield "".join(text for _, text in sorted(parts.items())) + suffix


def first_host(nodelist: str) -> str:
    host = next(hosts(nodelist))
    try:
        return parse_host(host)
    except ValueError:
        raise _bad_nodelist(f"{host[:80]!r} is not a host name") from None


def position_of(host: str, nodelist: str, limit: int = 100_000) -> int | None:
    """Return the place of `host` among the first `limit` hosts of the list."""
    for position, candidate in zip(range(limit), hosts(nodelist), strict=False):
        if candidate == host:
            return position
    return None


def _parse_counts(counts: str) -> list[tuple[int, int]]:
    runs = []
    for part in counts.split(","):
        tasks, repeats, nodes = part.partition("(x")
        closed = not repeats or nodes.endswith(")")
        nodes = nodes[:-1] if repeats else "1"
        if not (closed and is_digits(tasks) and is_digits(nodes)):
            raise ValueError("is not a list of task counts like 3(x2),1. Leave it as Slurm set it")
        runs.append((int(tasks), int(nodes)))
    return runs


def task_counts(counts: str) -> Iterator[int]:
    for task_count, node_count in _parse_counts(counts):
        yield from (task_count for _ in range(node_count))


def tasks_on_node(counts: str, node: int) -> int:
    """Return the entry for `node` in a list of task counts."""
    remaining = node
    for task_count, node_count in _parse_counts(counts):
        if 0 <= remaining < node_count and task_count:
            return task_count
        remaining -= node_count
    raise ValueError(f"gives node {node} no tasks. Leave it and SLURM_NODEID as Slurm set them")
