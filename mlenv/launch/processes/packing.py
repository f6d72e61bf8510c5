"""Pickles a function for ranks that could not import it.

Cloudpickle sends what `__main__` defines *by value*, that is, with its code. This adds the modules
that a rank could not import either, and what the rank needs to treat the copies as the originals.
"""

from __future__ import annotations

import contextlib
import linecache
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from mlenv.launch.processes import definitions, submodules

_lock = threading.Lock()  # cloudpickle's list of modules is global


def must_travel(module: ModuleType) -> bool:
    """Tell whether a rank's own import would fail, or miss pytest's rewriting of `assert`."""
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or module.__name__ == "__main__":
        return False
    if _is_rewritten_test(module, os.path.basename(file)):
        return True
    package = module.__name__.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(package, None) for finder in finders)


def _is_rewritten_test(module: ModuleType, file_name: str) -> bool:
    is_rewritten = "@pytest_ar" in vars(module)  # as pytest's plugins are too
    is_test = file_name.startswith(("test", "conftest")) or file_name.endswith("_test.py")
    return is_rewritten and is_test


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """Keep the file's name, which cloudpickle drops, and a notebook's source, for tracebacks."""
    file = code.co_filename
    lines = [] if os.path.exists(file) else linecache.getlines(file)
    return _load_code, (marshal.dumps(code), lines)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Decides for each module whether it travels, and lists the classes and functions that do."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.by_value: list[ModuleType] = []  # those that it has registered with cloudpickle
        self.of_main: dict[str, object] = {}  # the classes and functions, by their names there
        self.definitions: list[object] = []  # those of `__main__` and of the `by_value` modules
        self.seen_modules = set(cloudpickle.list_registry_pickle_by_value())

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return _reduce_code(item)
        if not isinstance(item, FunctionType | type):
            return super().reducer_override(item)

        self.register_if_it_must_travel(item.__module__)
        if item.__module__ == "__main__":
            self.note_name_in_main(item)
        reduced = super().reducer_override(item)
        if reduced is NotImplemented:  # it is pickled by its name
            return reduced
        if self.is_users(item.__module__):
            self.definitions.append(item)
        if isinstance(item, FunctionType):
            submodules.drop_unused(item, reduced)
        return reduced

    def register_if_it_must_travel(self, name: str) -> None:
        if name in self.seen_modules:
            return
        self.seen_modules.add(name)
        module = sys.modules.get(name)
        if module is not None and module.__name__ == name and must_travel(module):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)

    def note_name_in_main(self, item: FunctionType | type) -> None:
        """Note `item` if it can be reached from `__main__`, by itself or through a class."""
        path = item.__qualname__
        name = path.partition(".")[0]
        owner = getattr(sys.modules.get("__main__"), name, None)
        if owner is item or (isinstance(owner, type) and "<locals>" not in path):
            self.of_main[name] = owner
            self.of_main[path] = item

    def is_users(self, module: str) -> bool:
        """Tell whether a rank's workers would look for this module's definitions in vain."""
        if module == "__main__" or any(each.__name__ == module for each in self.by_value):
            return True
        # A rank that calls `spawn()` has a test module's definitions without the module.
        return module not in sys.modules


class _Call:
    """Unpickles as `function(*arguments())`.

    `arguments()` is asked only when the pickler gets here, so it can return what the pickler has
    found out until then.
    """

    def __init__(
        self, function: Callable[..., object], arguments: Callable[[], Iterable[object]]
    ) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, tuple(self._arguments())


def _arrive(item: object, file: str, of_main: dict[str, Any], copies: list[object]) -> object:
    """Settle the definitions that have come with `item` in this process, and return `item`."""
    for name, named in of_main.items():
        named.__qualname__ = name  # cloudpickle drops a nested class's
        if "." not in name:
            setattr(sys.modules["__main__"], name, named)
    definitions.adopt(file, copies)
    return item


@contextlib.contextmanager
def _pickler(file: IO[bytes]) -> Iterator[_Pickler]:
    with _lock:
        pickler = _Pickler(file)
        try:
            yield pickler
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)


def dump(item: object, file: IO[bytes]) -> None:
    """Pickle `item` for a process that may lack the modules of its classes and functions."""
    with _pickler(file) as pickler:
        pickler.dump(item)


def dump_for_ranks(item: object, file: IO[bytes], *, path: str) -> None:
    """Pickle `item` so that a rank can pickle its classes and functions in turn.

    What `__main__` defines gets its name there, which `torch.save` needs. The rank's own workers
    read the definitions from `path`, where the pickle must stay while they run.
    """
    with _pickler(file) as pickler:
        of_main = _Call(dict, lambda: [list(pickler.of_main.items())])
        copies = _Call(list, lambda: [list(pickler.definitions)])
        pickler.dump(_Call(_arrive, lambda: (item, path, of_main, copies)))


def why_unpicklable(item: object) -> str | None:
    """Return the error that pickling `item` raises, or None if it works."""
    try:
        with open(os.devnull, "wb") as nowhere:
            dump(item, nowhere)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
