"""Notices what a fixture changes in pytest's process.

There are two witnesses. `monkeypatch` and `mock.patch` are watched, which shows a change to any
object. A plain assignment shows when the namespaces are compared: the project's own to some depth,
and of libraries the functions and classes at the top of each module.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import pkgutil
import sys
import unittest.mock
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from mlenv.testing import private_names, slots
from mlenv.testing.generators import GENERATORS
from mlenv.testing.slots import ABSENT, Route, Slot

_LIBRARIES_HOOKS = ("hook", "showwarning")  # the ends of names that are there to be assigned


@dataclass(frozen=True)
class SlotChange:
    """A slot that may have changed, with what it held before."""

    slot: Slot
    before: object
    route: Route | None = None  # to the slot's owner, if it is known already
    is_by_library: bool = False  # one library has replaced a part of another

    @property
    def may_be_cache(self) -> bool:
        """Tell whether something private and empty was filled, as code does on its first use."""
        if self.route is None:
            return False
        steps = self.route.then(self.slot.kind, self.slot.key).steps
        is_private = any(kind == "attribute" and key.startswith("_") for kind, key in steps)
        was_empty = any(self.before is nothing for nothing in (ABSENT, None, False))
        return is_private and (was_empty or self.slot.kind == "content")


@dataclass
class Recording:
    """What one fixture has changed, or the test itself."""

    author: str  # as an error names it
    changes: list[SlotChange] = field(default_factory=list)
    seeded: set[str] = field(default_factory=set)  # the generators, by module
    has_set_threads: bool = False

    @contextlib.contextmanager
    def of_everything(self) -> Iterator[None]:
        snapshot = _Snapshot()
        with self.of_patchers(), self._of_seeds(), self._of_threads():
            yield
        patched = {(id(each.slot.owner), each.slot.key) for each in self.changes}
        for change in snapshot.changes():
            if (id(change.slot.owner), change.slot.key) not in patched:
                self.changes.append(change)

    def forget_caches(self) -> None:
        self.changes = [change for change in self.changes if not change.may_be_cache]

    @contextlib.contextmanager
    def of_patchers(self) -> Iterator[None]:
        with contextlib.ExitStack() as spies:
            for name in ("setattr", "delattr"):
                spies.enter_context(_spying(pytest.MonkeyPatch, name, self._on_attribute))
            for name in ("setitem", "delitem"):
                spies.enter_context(_spying(pytest.MonkeyPatch, name, self._on_item))
            for mock in filter(None, (unittest.mock, sys.modules.get("mock.mock"))):
                patcher = private_names.attribute_patcher(mock)
                spies.enter_context(_spying(patcher, "__enter__", self._on_mock))
                start = private_names.start_of_dict_patcher()
                spies.enter_context(_spying(mock.patch.dict, start, self._on_mock_dict))
            yield

    def _note(self, slot: Slot) -> None:
        if slot.owner is not os.environ:  # which the ranks inherit
            self.changes.append(SlotChange(slot, slot.read()))

    def _on_attribute(
        self, patcher: object, target: Any, name: Any = None, *rest: Any, **options: Any
    ) -> None:
        if isinstance(target, str):
            path, _, name = target.rpartition(".")
            target = pkgutil.resolve_name(path)
        self._note(Slot(target, "attribute", name))

    def _on_item(self, patcher: object, dic: Any, name: Any, *rest: Any, **options: Any) -> None:
        self._note(Slot(dic, "item", name))

    def _on_mock(self, patcher: object) -> None:
        owner, name = private_names.target_of_attribute_patcher(patcher)
        self._note(Slot(owner, "attribute", name))

    def _on_mock_dict(self, patcher: Any) -> None:
        mapping = private_names.target_of_dict_patcher(patcher)
        cleared = list(mapping) if patcher.clear else []
        for key in (*patcher.values, *cleared):
            self._note(Slot(mapping, "item", key))

    @contextlib.contextmanager
    def _of_seeds(self) -> Iterator[None]:
        """A state that has changed is no proof, since drawing a number changes it too."""
        seeds = {generator.module: generator.visible_seed() for generator in GENERATORS}
        with contextlib.ExitStack() as spies:
            for generator in GENERATORS:
                note = functools.partial(self._on_seed, generator.module)
                for module, name in generator.seeding_functions():
                    spies.enter_context(_spying(module, name, note))
            yield
        for generator in GENERATORS:
            if generator.visible_seed() not in (None, seeds[generator.module]):
                self.seeded.add(generator.module)

    def _on_seed(self, module: str, *args: object, **kwargs: object) -> None:
        if any(value is not None for value in (*args, *kwargs.values())):
            self.seeded.add(module)

    @contextlib.contextmanager
    def _of_threads(self) -> Iterator[None]:
        torch = sys.modules.get("torch")
        before = torch.get_num_threads() if torch else None
        yield
        if torch:
            self.has_set_threads = torch.get_num_threads() != before


@contextlib.contextmanager
def _spying(owner: object, name: str, spy: Callable[..., None]) -> Iterator[None]:
    """Have `spy` see the arguments of each call of `owner.name`, just before it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def spied_on(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        with contextlib.suppress(Exception):  # of a wrong call, which the original reports
            spy(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, spied_on)
    try:
        yield
    finally:
        if getattr(owner, name) is spied_on:
            setattr(owner, name, original)


class _Snapshot:
    """Shallow copies of namespaces, to be compared with them later."""

    def __init__(self) -> None:
        self._loaded = sys.modules.copy()
        self._modules = slots.importable_modules()
        self._libraries = [
            (module, Route(name), slots.namespace_of(module).copy())
            for name, module in self._modules.items()
            if not slots.is_projects_module(module)
        ]
        self._projects = [
            (owner, route, _copy_of(owner))
            for owner, route in slots.projects_objects(self._modules)
        ]

    def changes(self) -> Iterator[SlotChange]:
        for owner, route, before in self._projects:
            yield from _projects_changes(owner, route, before)
        for module, route, before in self._libraries:
            for key, old, new in _differences(before, slots.namespace_of(module)):
                if callable(old) and self._is_foreign(new, route.module, key):
                    is_by_library = not slots.is_projects_code(new)
                    yield SlotChange(Slot(module, "attribute", key), old, route, is_by_library)
        yield from self._stubbed_modules()

    def _is_foreign(self, new: object, module: str, key: str) -> bool:
        """Leave out what a library does to itself or on its import, as it does on a rank too."""
        if slots.is_projects_code(new):
            return True
        source = slots.module_name_of(new)
        is_own = source.partition(".")[0] in (module.partition(".")[0], "builtins")
        return source in self._modules and not is_own and not key.endswith(_LIBRARIES_HOOKS)

    def _stubbed_modules(self) -> Iterator[SlotChange]:
        for name, old, new in _differences(self._loaded, sys.modules.copy()):
            if issubclass(type(new), unittest.mock.NonCallableMock | SimpleNamespace):
                yield SlotChange(Slot(sys.modules, "item", name), old)


def _copy_of(owner: Any) -> Any:
    return list(owner) if slots.kind_of_slots(owner) == "content" else slots.entries_of(owner)


def _projects_changes(owner: object, route: Route, before: Any) -> Iterator[SlotChange]:
    kind = slots.kind_of_slots(owner)
    if kind == "content":
        if not Slot(owner, kind).holds(before):
            yield SlotChange(Slot(owner, kind), before, route)
        return
    for key, old, new in _differences(before, slots.entries_of(owner)):
        is_import = old is ABSENT and issubclass(type(new), ModuleType)
        is_pythons = kind == "attribute" and key.startswith("__") and not callable(new)
        if not (is_import or is_pythons):
            yield SlotChange(Slot(owner, kind, key), old, route)


def _differences(before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each key whose value is another object now, with both values."""
    if len(before) == len(after) and all(map(operator.is_, before.values(), after.values())):
        return
    for key in before | after:
        old = before.get(key, ABSENT)
        new = after.get(key, ABSENT)
        if old is not new:
            yield key, old, new
