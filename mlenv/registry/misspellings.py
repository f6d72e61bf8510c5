"""Names that are probably misspelt."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator

from mlenv.core import log
from mlenv.core.fields import SETTINGS, STANDARD
from mlenv.core.wording import grouped
from mlenv.errors import ConfigError
from mlenv.registry import inheritance
from mlenv.registry.current import Current

_PREFIX = "MLENV_"
_OWN = (inheritance.VARIABLE, "MLENV_RUN_")
_CUTOFF = 0.86  # MASTER_ADDRESS is just this close to MASTER_ADDR


def misspelt_names(now: Current) -> list[str]:
    """Return a warning for each variable or key of `.env` that seems meant for mlenv."""
    keys: dict[str, str] = {}
    with contextlib.suppress(ConfigError):  # a file past the limits matters only if it is ours
        keys = {key: entry.source for key, entry in now.keys.entries().items()}
    names = dict.fromkeys(now.environ.texts, "the environment") | keys
    return [*_unknown_settings(names), *_misspelt_keys(keys, now)]


def _unknown_settings(sources: dict[str, str]) -> Iterator[str]:
    """Warn of each name that begins with MLENV_ and is none of ours."""
    settings = [*(field.variable for field in SETTINGS), log.VARIABLE]
    endings = [setting.removeprefix(_PREFIX) for setting in settings]
    for name, source in sources.items():
        if not name.startswith(_PREFIX) or name in settings or name.startswith(_OWN):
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
    unset += [field.variable for field in others if not now.setting(field)]
    families = grouped((_family(name), name) for name in unset)
    for key, source in sources.items():
        if key in known or key.startswith(_PREFIX):
            continue
        if meant := _nearly_spelt(key, families.get(_family(key), [])):
            yield f"{key} (from {source}) is no variable that mlenv knows. Did you mean {meant}?"


def _family(name: str) -> str:
    """Return what a typing error leaves alone. DB_HOST is not HOST, and BETA2 is not BETA1."""
    return name[:1].upper() + "".join(filter(str.isdigit, name))


def _nearly_spelt(key: str, names: list[str]) -> str | None:
    # One word more makes another variable, such as INIT_METHOD_STD.
    by_letters = {_letters(name): name for name in names if not key.startswith(f"{name}_")}
    typed = _letters(key)
    close = difflib.get_close_matches(typed, by_letters, n=1, cutoff=_CUTOFF)
    # To difflib, RNAK is no closer to RANK than RACK is.
    close += [letters for letters in by_letters if sorted(letters) == sorted(typed)]
    return by_letters[close[0]] if close else None


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.upper()))
