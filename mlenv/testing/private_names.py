"""The names of Python's that are not public, and that the pytest plugin needs."""

from __future__ import annotations

import pkgutil
import warnings
from types import ModuleType
from typing import Any


def warning_filters() -> list[Any]:
    """Return those in force. A free-threaded Python keeps them in a context variable."""
    if hasattr(warnings, "_get_filters"):  # from Python 3.14
        return list(warnings._get_filters())
    return list(warnings.filters)


def attribute_patcher(mock: ModuleType) -> Any:
    """Return the class of what `mock.patch()` and `mock.patch.object()` give."""
    return type(mock.patch.object(object, "name"))


def target_of_attribute_patcher(patcher: Any) -> tuple[object, str]:
    return patcher.getter(), patcher.attribute


def target_of_dict_patcher(patcher: Any) -> Any:
    mapping = patcher.in_dict
    return pkgutil.resolve_name(mapping) if isinstance(mapping, str) else mapping


def start_of_dict_patcher() -> str:
    """Return the method that each use of `mock.patch.dict()` calls, also as a decorator."""
    return "_patch_dict"
