"""Masking secrets by their text, wherever that has got to: another value, or an exception.

Errors, warnings and `say()` pass through `mask()`. So must all else that mlenv prints or stores.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

HIDDEN = "***"
SHORTEST = 6  # a shorter text would turn up in other words and numbers

# Returns the variables that are declared secret. The registry replaces it.
secret_names: Callable[[], Iterable[str]] = tuple
# By variable. A text stays, since an exception may outlive the assignment that it quotes.
_texts: dict[str, set[str]] = {}


def remember(variable: str, text: str) -> None:
    """Note a text to mask if `variable` is a secret, or is declared one later."""
    _texts.setdefault(variable, set()).add(text)


def mask(text: str) -> str:
    """Return `text` with `***` for each secret. It takes no lock, and reads no file."""
    forms: set[str] = set()
    for variable in tuple(secret_names()):
        for secret in (os.environ.get(variable, ""), *_texts.get(variable, ())):
            forms.update(_forms_of(secret.strip()))
    for form in sorted(forms, key=len, reverse=True):  # one may be a part of another
        text = text.replace(form, HIDDEN)
    return text


def _forms_of(secret: str) -> tuple[str, ...]:
    """Return a secret as it is, and with the escapes that an exception's text may give it."""
    if len(secret) < SHORTEST:
        return ()
    return secret, repr(secret)[1:-1]
