"""The attributes and items that a fixture can change, and how a rank finds its own of each.

`issubclass(type(x), ...)` stands for `isinstance` here, which would wake a proxy or a lazy module.
"""

from __future__ import annotations

import argparse
import enum
import functools
import importlib
import operator
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from mlenv.launch.processes.packing import must_travel
from mlenv.launch.processes.stacks import is_projects_file

_DEPTH = 4  # of steps from a module, in the project's own objects
_MOST_ENTRIES = 1000  # a larger container is data, and no setting
_ALWAYS_LIBRARIES = ("torch", "_pytest")  # also when they are installed from a checkout

SlotKind = Literal["attribute", "item", "content"]  # the last is all that a list or a set holds


class Absent(enum.Enum):
    """The value of a slot that does not exist."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT


@dataclass(frozen=True, eq=False)
class Slot:
    """A place that holds a value: an attribute or an item of `owner`, or all that it contains."""

    owner: Any
    kind: SlotKind
    key: Any = None

    def read(self) -> Any:
        if self.kind == "content":
            return list(self.owner)
        if self.kind == "item":
            return self.owner.get(self.key, ABSENT)
        if issubclass(type(self.owner), type):
            return vars(self.owner).get(self.key, ABSENT)  # which keeps a `staticmethod` one
        return getattr(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        if self.kind == "content":
            self._refill(value)
        elif value is ABSENT:
            self._delete()
        elif self.kind == "item":
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)

    def _refill(self, content: list[Any]) -> None:
        self.owner.clear()
        if isinstance(self.owner, list):
            self.owner.extend(content)
        else:
            self.owner.update(content)

    def _delete(self) -> None:
        if self.read() is ABSENT:
            return
        if self.kind == "item":
            del self.owner[self.key]
        else:
            delattr(self.owner, self.key)

    def holds(self, value: Any) -> bool:
        present = self.read()
        if self.kind == "content":
            return len(present) == len(value) and all(map(operator.is_, present, value))
        if type(present) is type(value) and type(value).__name__.endswith("method"):
            return bool(present == value)  # a bound method is made anew for each reader
        return present is value


class Step(NamedTuple):
    kind: SlotKind
    key: Any = None

    def __str__(self) -> str:
        return {"attribute": f".{self.key}", "item": f"[{self.key!r}]", "content": ""}[self.kind]


class Route(NamedTuple):
    """The way from a module to an object, which is the same in each process."""

    module: str
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        return self.module + "".join(map(str, self.steps))

    def then(self, kind: SlotKind, key: Any) -> Route:
        return Route(self.module, (*self.steps, Step(kind, key)))

    def follow(self) -> Any:
        found: Any = importlib.import_module(self.module)
        for kind, key in self.steps:
            found = found[key] if kind == "item" else getattr(found, key)
        return found


def route_to(owner: object) -> Route | None:
    """Return how a rank finds its own `owner`; None if no module that it could import has it."""
    modules = importable_modules()
    for name, module in modules.items():
        if module is owner:
            return Route(name)
    if issubclass(type(owner), type) and (route := _route_to_class(owner, modules)):
        return route
    for found, route in projects_objects(modules):
        if found is owner:
            return route
    for name, module in modules.items():
        for key, value in namespace_of(module).copy().items():
            if value is owner:
                return Route(name).then("attribute", key)
    return None


def _route_to_class(owner: Any, modules: Mapping[str, ModuleType]) -> Route | None:
    names = owner.__qualname__.split(".")
    found: Any = modules.get(owner.__module__)
    for name in names:
        found = getattr(found, name, None)
    steps = tuple(Step("attribute", name) for name in names)
    return Route(owner.__module__, steps) if found is owner else None


def importable_modules() -> dict[str, ModuleType]:
    """Return the loaded modules, less those that reach the ranks as copies, such as the test's."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and not _is_copied(module)
    }


def is_in_copied_module(item: object) -> bool:
    """Tell whether a rank can come by `item` only as a part of such a copy."""
    importable = importable_modules()
    copied = {name: each for name, each in sys.modules.copy().items() if name not in importable}
    return any(found is item for found, _ in projects_objects(copied))


def _is_copied(module: ModuleType) -> bool:
    if namespace_of(module).get("__name__") == "__main__":
        return True
    return is_projects_module(module) and _must_travel(module)


_must_travel = functools.cache(must_travel)
_is_projects_file = functools.cache(is_projects_file)


def is_projects_module(module: object) -> bool:
    namespace = namespace_of(module)
    file = namespace.get("__file__")
    if not (isinstance(file, str) and _is_projects_file(file)):
        return False
    return str(namespace.get("__name__")).partition(".")[0] not in _ALWAYS_LIBRARIES


def is_projects_code(item: object) -> bool:
    """Tell whether the project defines this function or class, or this object's class."""
    return is_projects_module(sys.modules.get(module_name_of(item)))


def module_name_of(item: Any) -> str:
    has_own = issubclass(type(item), type) or "function" in type(item).__name__
    definition = item if has_own else type(item)
    return str(definition.__module__)


def namespace_of(item: object) -> Any:
    """Return `vars(item)`, or nothing, without waking a lazy module or a proxy."""
    if issubclass(type(item), type):
        return vars(item)
    try:
        return object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}


def projects_objects(modules: Mapping[str, ModuleType]) -> Iterator[tuple[Any, Route]]:
    """Yield the project's modules, and the containers, classes and objects near their top."""
    roots = [(each, Route(name)) for name, each in modules.items() if is_projects_module(each)]
    queue: deque[tuple[Any, Route]] = deque(roots)
    seen = {id(module) for module, _ in roots}
    while queue:
        owner, route = queue.popleft()
        yield owner, route
        kind = kind_of_slots(owner)
        if kind == "content" or len(route.steps) >= _DEPTH:
            continue
        for key, value in entries_of(owner).items():
            is_plain_key = type(key) in (str, int) and not str(key).startswith("__")
            if is_plain_key and id(value) not in seen and _holds_state(value):
                seen.add(id(value))
                queue.append((value, route.then(kind, key)))


def _holds_state(item: Any) -> bool:
    if issubclass(type(item), dict | list | set):
        return len(item) <= _MOST_ENTRIES
    if type(item) in (SimpleNamespace, argparse.Namespace):
        return True
    return "function" not in type(item).__name__ and is_projects_code(item)


def kind_of_slots(owner: object) -> SlotKind:
    if issubclass(type(owner), list | set):
        return "content"
    return "item" if issubclass(type(owner), dict) else "attribute"


def entries_of(owner: Any) -> dict[Any, Any]:
    """Return a copy of a dict's items, or of anything else's attributes."""
    return dict(dict.items(owner)) if kind_of_slots(owner) == "item" else namespace_of(owner).copy()
