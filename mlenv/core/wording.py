"""Lists and tables that stay short in a job of any size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from mlenv.core.fields import T

_Key = TypeVar("_Key")


def grouped(pairs: Iterable[tuple[_Key, T]]) -> dict[_Key, list[T]]:
    """Return the items of each key, both in the order in which they come."""
    groups: dict[_Key, list[T]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def listed(items: Sequence[str], separator: str = ", ", most: int = 12) -> str:
    """Join the first items, and say how many more there are."""
    if len(items) <= most:
        return separator.join(items)
    return f"{separator.join(items[:most])} and {len(items) - most} more"


def name_ranks(ranks: Iterable[int], most: int = 12) -> str:
    """Return `rank 3` or `ranks 1, 3-7`."""
    distinct = sorted(set(ranks))
    runs: list[list[int]] = []  # of consecutive ranks
    for rank in distinct:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    noun = "rank" if len(distinct) == 1 else "ranks"
    return f"{noun} {listed(texts, most=most)}"


def who_has(texts_by_rank: Iterable[tuple[int, str]]) -> list[str]:
    """Return `gloo on ranks 0-2` for each of the different texts."""
    ranks_by_text = grouped((text, rank) for rank, text in texts_by_rank)
    return [f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_text.items()]


def format_table(rows: list[list[str]]) -> str:
    """Return the rows with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def on_one_line(text: str) -> str:
    """Escape control characters, so that a user's text cannot pass for a line of ours."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
