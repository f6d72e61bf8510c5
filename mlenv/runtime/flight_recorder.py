"""Turning on torch's flight recorder, which gives the watch its details. From 2.11 it is on."""

from __future__ import annotations

import os
import re

from mlenv.core.fields import is_digits

_SIZE = "TORCH_FR_BUFFER_SIZE"
_OLD_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"  # from 2.8, torch warns of this one
_ENTRIES = 2000  # as torch has it where it is on


def variables_to_set(torch_version: str) -> dict[str, str]:
    """Return what turns the recorder on. That is nothing if it is on, or the user has decided."""
    release = tuple(int(number) for number in re.findall(r"\d+", torch_version)[:2])
    if release >= (2, 11) or os.environ.get(_SIZE) or os.environ.get(_OLD_SIZE):
        return {}
    return {_SIZE if release >= (2, 8) else _OLD_SIZE: str(_ENTRIES)}


def size() -> int:
    """Return how many entries it may hold."""
    texts = (os.environ.get(name, "").strip() for name in (_SIZE, _OLD_SIZE))
    return max((int(text) for text in texts if is_digits(text)), default=_ENTRIES)
