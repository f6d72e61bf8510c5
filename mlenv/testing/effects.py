"""Repeats on the ranks what a test's fixtures have changed, or names the one where it cannot.

Fixtures run once, in pytest's process, so that all ranks share a `tmp_path` or a server. But a rank
imports each module afresh, so a patched function would be the real one there.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from mlenv.errors import ConfigError
from mlenv.launch.processes import packing
from mlenv.testing import slots
from mlenv.testing.generators import GENERATORS
from mlenv.testing.slots import Route, Slot, Step
from mlenv.testing.torch_modes import in_modes, present_modes

if TYPE_CHECKING:
    from mlenv.testing.recording import Recording, SlotChange

# Of the test that is running, from its first fixture to the test itself. The plugin keeps it.
in_force: list[Recording] = []


class Patch(NamedTuple):
    """One change, in the form in which a rank repeats it."""

    author: str
    route: Route  # to the owner
    step: Step
    value: object

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            slot = Slot(self.route.follow(), *self.step)
            before = slot.read()
            slot.write(self.value)
        except Exception as error:
            raise _refusal(self.author, f"{self.route}{self.step}", repr(error)) from None
        try:
            yield
        finally:
            slot.write(before)  # mlenv's own work after the test must not meet it


@dataclass(frozen=True)
class Effects:
    """All that a test's fixtures have changed, and that a rank would not inherit."""

    patches: list[Patch]
    states: dict[str, Any]  # of the generators that were seeded, by module
    modes: dict[str, object]
    threads: int | None

    @classmethod
    def of_this_test(cls, call: object, *, is_forked: bool) -> Effects:
        """Collect them for ranks that get `call`. A fork has all but the generators' states."""
        seeded = {module for recording in in_force for module in recording.seeded}
        states = {each.module: each.get_state() for each in GENERATORS if each.module in seeded}
        if is_forked:
            return cls([], states, {}, None)
        patches = []
        for recording in in_force:
            for change in recording.changes:
                if patch := _patch_for(change, recording.author, call):
                    patches.append(patch)
        has_set_threads = any(recording.has_set_threads for recording in in_force)
        threads = sys.modules["torch"].get_num_threads() if has_set_threads else None
        return cls(patches, states, present_modes(), threads)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.threads:
            sys.modules["torch"].set_num_threads(self.threads)
        # Imports come first, as they did in pytest's process. They may draw random numbers.
        for patch in self.patches:
            with contextlib.suppress(Exception):  # reported below, with the fixture's name
                importlib.import_module(patch.route.module)
        for generator in GENERATORS:
            if generator.module in self.states:
                generator.set_state(self.states[generator.module])
        with in_modes(self.modes), contextlib.ExitStack() as applied:
            for patch in self.patches:
                applied.enter_context(patch.applied())
            yield


def _patch_for(change: SlotChange, author: str, call: object) -> Patch | None:
    """Return how a rank repeats `change`; None if it was undone, or is in the rank's copy."""
    slot = change.slot
    if slot.holds(change.before):
        return None
    step = Step(slot.kind, slot.key)
    value = slot.read()
    route = change.route or slots.route_to(slot.owner)
    name = f"{route or _name_of(slot.owner)}{step}"
    if reason := _why_unsendable(step, value):
        raise _refusal(author, name, reason)
    if change.is_by_library:
        raise _refusal(author, name, f"it needs the state of {slots.module_name_of(value)}")
    if route:
        return Patch(author, route, step, value)
    is_definition = issubclass(type(slot.owner), ModuleType | type)
    if is_definition or slots.is_in_copied_module(slot.owner):
        return None
    if packing.is_part_of(slot.owner, call):
        return None
    raise _refusal(author, name, "the test does not get that object, and no module has it")


def _name_of(owner: Any) -> str:
    is_definition = issubclass(type(owner), ModuleType | type)
    return str(owner.__name__) if is_definition else f"a {type(owner).__name__}"


def _why_unsendable(step: Step, value: object) -> str | None:
    mock = slots.namespace_of(value).get("mock", value)  # `autospec` wraps one in a function
    if hasattr(type(mock), "mock_calls"):
        return "a mock cannot be pickled"
    if type(value) is ModuleType and value.__spec__ is None:
        return "a rank cannot import that module"
    return packing.why_unpicklable((step, value))


def _refusal(author: str, name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{author} has changed {name}, and that cannot be repeated on the ranks ({reason}). "
        "Make the change inside the function that the ranks run, patch with a plain function or "
        'value, or pass start_method="fork".'
    )
