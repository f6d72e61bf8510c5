"""Slurm's compressed lists: hosts (`node[01-03,07]`) and task counts (`3(x2),1`).

Nothing is expanded up front, so a range of a billion hosts costs no more than one host.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from mlenv.parsers import is_digits, parse_host

# First number, last number, and the width that both are padded to.
Span = tuple[int, int, int]
# The text before each pair of brackets with the spans inside it, then the text after them.
Pattern = tuple[list[tuple[str, list[Span]]], str]


def _malformed(reason: str) -> ValueError:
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
            raise _malformed(f"{part[:40]!r} is not a number or a rising range")
        spans.append((int(first), int(last), len(first)))
    return spans


def _parse(nodelist: str) -> list[Pattern]:
    patterns = []
    # An unpaired bracket becomes part of a name here, and is refused below.
    for entry in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", nodelist):
        pieces = re.split(r"\[([^\[\]]*)\]", entry)
        literals, ranges = pieces[::2], pieces[1::2]
        if any("[" in literal or "]" in literal for literal in literals):
            raise _malformed("its brackets do not pair up")
        groups = [(literals[index], _parse_spans(text)) for index, text in enumerate(ranges)]
        patterns.append((groups, literals[-1]))
    if not patterns:
        raise _malformed("it names no host")
    return patterns


def _length(spans: list[Span]) -> int:
    return sum(last - first + 1 for first, last, _ in spans)


def _number_at(spans: list[Span], index: int) -> str:
    for first, last, width in spans:
        if index <= last - first:
            return str(first + index).zfill(width)
        index -= last - first + 1
    raise IndexError(index)


def hosts(nodelist: str) -> Iterator[str]:
    """Yield the hosts in the order of `scontrol show hostnames`."""
    for groups, suffix in _parse(nodelist):
        lengths = [_length(spans) for _, spans in groups]
        total = 1
        for length in lengths:
            total *= length
        # In Slurm the last bracket counts fastest, then the others from the left.
        order = [len(groups) - 1, *range(len(groups) - 1)] if groups else []
        for position in range(total):
            parts = [""] * len(groups)
            for group in order:
                position, index = divmod(position, lengths[group])
                prefix, spans = groups[group]
                parts[group] = prefix + _number_at(spans, index)
            yield "".join(parts) + suffix


def first_host(nodelist: str) -> str:
    host = next(hosts(nodelist))
    try:
        return parse_host(host)
    except ValueError:
        raise _malformed(f"{host[:80]!r} is not a host name") from None


def position_of(host: str, nodelist: str, limit: int = 100_000) -> int | None:
    """Return the place of `host` among the first `limit` hosts of the list."""
    for position, candidate in zip(range(limit), hosts(nodelist), strict=False):
        if candidate == host:
            return position
    return None


def tasks_on_node(counts: str, node: int) -> int:
    """Return the entry for `node` in a list of task counts."""
    runs = []
    for part in counts.split(","):
        tasks, repeats, nodes = part.partition("(x")
        closed = not repeats or nodes.endswith(")")
        nodes = nodes[:-1] if repeats else "1"
        if not (closed and is_digits(tasks) and is_digits(nodes)):
            raise ValueError("is not a list of task counts like 3(x2),1. Leave it as Slurm set it")
        runs.append((int(tasks), int(nodes)))
    remaining = node
    for task_count, node_count in runs:
        if 0 <= remaining < node_count and task_count:
            return task_count
        remaining -= node_count
    raise ValueError(f"gives node {node} no tasks. Leave it and SLURM_NODEID as Slurm set them")
