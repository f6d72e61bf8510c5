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
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def name_ranks(ranks: Iterable[int], most: int = 12) -> str:
    """Return `rank 3` or `ranks 1, 3-7`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return ("rank " if len(texts) == 1 and "-" not in texts[0] else "ranks ") + listed(
        texts, most=most
    )


def who_has(texts_by_rank: Iterable[tuple[int, str]]) -> list[str]:
    """Return `gloo on ranks 0-2` for each of the different texts."""
    ranks_by_text = grouped((text, rank) for rank, text in texts_by_rank)
    return [f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_text.items()]


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def on_one_line(text: str) -> str:
    """Escape control characters, so that a user's text cannot pass for a line of ours."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
