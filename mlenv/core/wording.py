"""Lists and tables that stay short in a job of any size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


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


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
