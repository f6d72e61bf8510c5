"""Names that are probably misspelt."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator

from mlenv.core import log
from mlenv.core.fields import SETTINGS, STANDARD
from mlenv.core.wording import grouped
from mlenv.detection.torchrun import CALLED_OFF, STARTED, MlenvRun
from mlenv.errors import ConfigError
from mlenv.registry import inheritance
from mlenv.registry.current import Current

_PREFIX = "MLENV_"
_SHORTEST_WITH_TYPO = 6  # shorter names are one letter away from too many other words
_LONGEST_COMPARED = 100


def misspelt_names(now: Current) -> list[str]:
    """Return a warning for each variable or key of `.env` that seems meant for mlenv."""
    keys: dict[str, str] = {}
    with contextlib.suppress(ConfigError):  # a file past the limits matters only if it is ours
        keys = {key: entry.source for key, entry in now.dotenv.entries().items()}
    names = dict.fromkeys(now.inputs.inherited.texts, "the environment") | keys
    return [*_unknown_settings(names), *_misspelt_keys(keys, now)]


def _unknown_settings(sources: dict[str, str]) -> Iterator[str]:
    """Warn of each name that begins with MLENV_ and is none of ours."""
    settings = [*(field.variable for field in SETTINGS), log.VARIABLE]
    known = {*settings, inheritance.VARIABLE, *MlenvRun.markers, CALLED_OFF, STARTED}
    endings = [setting.removeprefix(_PREFIX) for setting in settings]
    for name, source in sources.items():
        if not name.startswith(_PREFIX) or name in known:
            continue
        close = difflib.get_close_matches(name.removeprefix(_PREFIX).upper(), endings, n=1)
        fix = f"Did you mean {_PREFIX}{close[0]}?" if close else f"It has {', '.join(settings)}."
        yield f"{name} (from {source}) is no setting of mlenv's, and has no effect. {fix}"


def _misspelt_keys(sources: dict[str, str], now: Current) -> Iterator[str]:
    """Warn of each key that nearly spells a variable which has no value."""
    if not sources:
        return
    others = [*SETTINGS, *(declaration.field for declaration in now.data.declared.values())]
    known = {field.variable for field in (*STANDARD, *others)}
    unset = [field.variable for field in STANDARD if not now.resolution.supplier(field)]
    unset += [field.variable for field in others if not now.inputs.setting(field)]
    # Comparing each key with each name would take time that grows with the square.
    names_by_form = grouped((form, name) for name in unset for form in _shortened(name))
    for key, source in sources.items():
        if key in known or key.startswith(_PREFIX):
            continue
        near = (name for form in _shortened(key) for name in names_by_form.get(form, ()))
        meant = next((name for name in near if _nearly_spells(key, name)), None)
        if meant is not None:
            yield f"{key} (from {source}) is no variable that mlenv knows. Did you mean {meant}?"


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.upper()))


def _shortened(word: str) -> list[str]:
    """Return forms of a word, of which it shares one with each word that it nearly spells."""
    letters = _letters(word)[:_LONGEST_COMPARED]
    places = [place for place, letter in enumerate(letters) if letter.isalpha()]
    without_one = [letters[:place] + letters[place + 1 :] for place in places]
    without_ending = [letters[:-count] for count in (2, 3) if letters[-count:].isalpha()]
    return [letters, *without_one, *without_ending]


def _nearly_spells(key: str, name: str) -> bool:
    """Allow for letter case, separators, and one typing error.

    No cutoff of difflib's serves: it finds BANK as close to RANK as RNAK.
    """
    typed = _letters(key)
    meant = _letters(name)
    if typed == meant:
        return True
    if abs(len(typed) - len(meant)) > 3:
        return False
    # Between the start and the end that they share, `extra` was typed in place of `missing`.
    start = _shared_length(typed, meant)
    end = _shared_length(typed[start:][::-1], meant[start:][::-1])
    extra = typed[start : len(typed) - end]
    missing = meant[start : len(meant) - end]
    if not start or not (extra + missing).isalpha():
        return False  # another tool's prefix, or another number, as in BETA1 and BETA2
    if len(extra) == 2 and extra == missing[::-1]:  # two letters are swapped
        return len(meant) > 3
    if len(meant) < _SHORTEST_WITH_TYPO or key.upper().startswith(f"{name.upper()}_"):
        return False
    is_spelt_out = not missing and not end  # MASTER_ADDRESS
    return is_spelt_out or max(len(extra), len(missing)) == 1


def _shared_length(first: str, second: str) -> int:
    """Return how many characters the two begin with alike."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
