"""Compares the settings that must be the same on every rank. Pure."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mlenv.rendezvous.wording import listed, name_ranks

_LONGEST_SHOWN = 80
_MOST_LISTED = 4  # of settings, and of values for each


class Setting(NamedTuple):
    name: str
    digest: str  # of what is compared
    shown: str
    source: str

    @classmethod
    def of(cls, name: str, compared: str, text: str, source: str) -> Setting:
        digest = hashlib.sha256(compared.encode(errors="backslashreplace")).hexdigest()[:16]
        shown = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
        return cls(name, digest, shown, source)


def encode(settings: Iterable[Setting]) -> str:
    return json.dumps(list(settings), separators=(",", ":"))


def _decode(text: str) -> list[Setting]:
    try:
        return [Setting(*map(str, entry)) for entry in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return []  # from a release that sends none


def disagreement(texts_by_rank: Mapping[int, str]) -> str | None:
    """Compare each setting among the ranks that have it."""
    ranks_by_text: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts_by_rank.items()):
        ranks_by_text[text].append(rank)
    by_name: dict[str, dict[Setting, list[int]]] = defaultdict(lambda: defaultdict(list))
    for text, ranks in ranks_by_text.items():
        for setting in _decode(text):
            by_name[setting.name][setting] += ranks
    differences = [
        f"{name} differs: {_describe(variants)}."
        for name, variants in by_name.items()
        if len({setting.digest for setting in variants}) > 1
    ]
    if not differences:
        return None
    return f"{listed(differences, ' ', _MOST_LISTED)} Give every rank the same."


def _describe(variants: Mapping[Setting, list[int]]) -> str:
    # One of each value first, so that a cut list still shows a difference.
    firsts = {setting.digest: setting for setting in reversed(list(variants))}
    parts = [
        f"{each.shown}{each.source and f' (from {each.source})'} on {name_ranks(variants[each])}"
        for each in sorted(variants, key=lambda setting: firsts[setting.digest] is not setting)
    ]
    return listed(parts, "; ", 2 * _MOST_LISTED)
