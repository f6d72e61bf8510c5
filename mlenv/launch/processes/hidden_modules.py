"""Makes preloaded modules behave as if the script's own `import` had loaded them.

The problem: torch reads variables on import, and a forked rank has imported it before the script's
first line. What the script, or a library, sets before its `import torch` would have no effect.

What does not work: torch cannot be imported a second time in one process. Python tells nobody of
the import of a module that it has already. And watching `os.environ` would not tell whether a
variable is set above the import or below.

The solution: a rank begins with the preloaded modules taken out of `sys.modules`. So the script's
import comes to the finder here, which looks at what has changed since the rank began:

- Nearly always nothing, and it puts the modules back.
- A variable that they read, while torch is still hidden. Up to there a script has seldom done more
  than import, so the rank starts again as a fresh interpreter.
- A variable of the compiler, which is hidden apart from torch. By then the script may have done
  anything, so the compiler's `config` modules are evaluated again instead.
"""

from __future__ import annotations

import copy
import functools
import importlib.abc
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from mlenv.launch.processes import bound_group, teardown_order, torch_private
from mlenv.launch.processes.preloading import COMPILER, Imports, changed_variables
from mlenv.registry.read_on_import import is_read_on_import

_USERS = "--preload"
_INDUCTOR = "torch._inductor"
# The groups of modules that come back together, each with those that its import would bring along.
# Other packages stay in sight, so that importing one of them does not count as importing torch.
_GROUPS: dict[str, tuple[str, ...]] = {
    _USERS: (),
    "numpy": (),
    "tqdm": (),
    "triton": (),
    "torch": (_USERS, "numpy", "tqdm"),
    _INDUCTOR: ("torch",),
    COMPILER: (_INDUCTOR, "triton"),
}


class HiddenModules:
    """A finder for `sys.meta_path`, which hands out the modules that it has hidden."""

    def __init__(self, imports: Imports, start_again: Callable[[], None]) -> None:
        self._imports = imports
        self._environ = dict(os.environ)  # the hidden modules have seen these values
        self._start_again = start_again
        self._pid = os.getpid()
        self._groups: dict[str, dict[str, ModuleType]] = defaultdict(dict)  # modules by name
        self._hidden: dict[str, str] = {}  # the group of each module that is still hidden
        self._compilers_replacements: dict[str, object] = {}  # of names in `torch`
        self._torchs_in_sys: dict[str, object] = {}  # attributes that torch has given `sys`
        self._configs = list(imports.compilers_configs)  # that the script has yet to import

    def hide(self) -> None:
        """Take the preloaded modules out of sight, with the traces that they have left."""
        preloaded = self._imports.users_modules | self._imports.our_modules
        for name, module in list(sys.modules.items()):
            group = self._group_of(name) if name in preloaded else None
            if group is not None:
                self._groups[group][name] = module
                self._hidden[name] = group
        if not self._hidden:
            return
        for modules in self._groups.values():
            for parent, child in _outer_parents(modules):
                vars(parent).pop(child, None)
        if COMPILER in self._groups:
            self._undo_compilers_replacements()
        mark = torch_private.IMPORT_MARK
        if "torch" in self._hidden and hasattr(sys, mark):
            self._torchs_in_sys[mark] = vars(sys).pop(mark)
        for name in self._hidden:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        teardown_order.restore_at_exit(list(self._hidden))

    def _undo_compilers_replacements(self) -> None:
        """Put back torch's own names. The compiler's `torch.manual_seed` would import it early."""
        torchs_names = vars(sys.modules["torch"])
        for name, original in self._imports.replaced_in_torch.items():
            self._compilers_replacements[name] = torchs_names.get(name)
            torchs_names[name] = original

    def _redo_compilers_replacements(self) -> None:
        torchs_names = vars(sys.modules["torch"])
        for name, replacement in self._compilers_replacements.items():
            is_untouched = torchs_names.get(name) is self._imports.replaced_in_torch[name]
            if is_untouched:
                torchs_names[name] = replacement

    def _group_of(self, name: str) -> str | None:
        """Return the group of a preloaded module, or None if it stays in sight."""
        for root in (COMPILER, _INDUCTOR):
            is_within = name == root or name.startswith(f"{root}.")
            if is_within and root in self._imports.our_modules:
                return root
        package = name.partition(".")[0]
        if package in ("mlenv", "functorch"):
            package = "torch"  # which these modules hold without importing it again
        if package in sys.stdlib_module_names:
            return None
        if package in self._imports.users_modules:
            can_be_found = getattr(sys.modules.get(package), "__spec__", None) is not None
            return _USERS if can_be_found else None
        return package if package in _GROUPS else None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return a spec whose loader reveals the module's group.

        Nothing is revealed yet, since libraries also call this to ask whether torch is installed.
        """
        group = self._hidden.get(name)
        if group is None:
            return None
        module = self._groups[group][name]
        spec = copy.copy(getattr(module, "__spec__", None) or ModuleSpec(name, None))
        spec.name = name
        spec.loader = _Loader(module, functools.partial(self._on_import, group))
        return spec

    def _on_import(self, group: str) -> None:
        if self._needs_fresh_interpreter(group):
            self._start_again()
        if group == COMPILER:
            bound_group.hold(self._imports.our_modules)
        self._reveal(group)

    def _needs_fresh_interpreter(self, group: str) -> bool:
        if "torch" not in self._hidden or os.getpid() != self._pid:
            return False  # too late; or a child of the script's, which cannot start the script
        changed = changed_variables(self._environ)
        if any(map(is_read_on_import, changed)):
            return True
        if _USERS in self._groups and changed & self._imports.read_by_user:
            return True
        return self._is_running_again(group)

    def _is_running_again(self, group: str) -> bool:
        """Tell whether another import hook has got ahead of this one, and is importing a copy."""
        modules = self._groups[group]
        return any(sys.modules.get(name, module) is not module for name, module in modules.items())

    def reveal_all(self) -> None:
        """Put all modules back. This is for the script's end, when nothing may start it again."""
        self._configs.clear()
        for group in _GROUPS:
            self._reveal(group)

    def _reveal(self, group: str) -> None:
        for needed in _GROUPS[group]:
            self._reveal(needed)
        modules = self._groups.get(group, {})
        if self._hidden.keys().isdisjoint(modules):
            return
        for name, module in modules.items():
            sys.modules.setdefault(name, module)
        for name in modules:
            self._hidden.pop(name, None)
        for parent, child in _outer_parents(modules):
            vars(parent).setdefault(child, modules[f"{parent.__name__}.{child}"])
        if "torch" in modules:
            vars(sys).update(self._torchs_in_sys)
        if group == COMPILER:
            self._redo_compilers_replacements()
        if group in (COMPILER, _INDUCTOR):
            self._update_configs(group)

    def _update_configs(self, group: str) -> None:
        """Have the `config` modules that come with `group` take up what the script has set."""
        due = [each for each in self._configs if group == COMPILER or each.name.startswith(group)]
        self._configs = [each for each in self._configs if each not in due]
        changed = changed_variables(self._environ)
        if changed:
            for config in due:
                config.read_again(changed)


class _Loader(importlib.abc.Loader):
    """Hands the import system a module that has run already."""

    def __init__(self, module: ModuleType, on_import: Callable[[], None]) -> None:
        self._module = module
        self._on_import = on_import
        self._spec = getattr(module, "__spec__", None)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        self._on_import()
        vars(module)["__spec__"] = self._spec  # which the import system has replaced


def _outer_parents(modules: dict[str, ModuleType]) -> list[tuple[ModuleType, str]]:
    """Return each package outside a group that has one of its modules, and under which name."""
    found = []
    for name in modules:
        parent, _, child = name.rpartition(".")
        if parent not in modules and parent in sys.modules:
            found.append((sys.modules[parent], child))
    return found
