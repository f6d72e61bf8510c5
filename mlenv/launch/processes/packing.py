"""Pickles a function for ranks that could not import it."""

from __future__ import annotations

import contextlib
import dis
import itertools
import linecache
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from mlenv.launch.processes import definitions

_lock = threading.Lock()  # cloudpickle's list of modules is global


def must_travel(module: ModuleType) -> bool:
    """Tell whether a rank's own import would fail, or miss pytest's rewriting of `assert`."""
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or module.__name__ == "__main__":
        return False
    if "@pytest_ar" in vars(module):
        name = os.path.basename(file)
        if name.startswith(("test", "conftest")) or name.endswith("_test.py"):
            return True
    package = module.__name__.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(package, None) for finder in finders)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    """Keep the file's name, which cloudpickle drops, and a notebook's source, for tracebacks."""
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _attribute_reads(code: CodeType) -> Iterator[tuple[dis.Instruction, str]]:
    """Yield each attribute that `code` reads, with the instruction that loads its owner."""
    for owner, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            yield owner, step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_reads(constant)


def _may_use(function: FunctionType, submodule: ModuleType) -> bool:
    """Cloudpickle takes `torch.tensor` for `dist.tensor`, whose import costs each rank seconds."""
    parent, _, name = submodule.__name__.rpartition(".")
    owners = [
        function.__globals__.get(owner.argval) if owner.opname == "LOAD_GLOBAL" else None
        for owner, attribute in _attribute_reads(function.__code__)
        if attribute == name
    ]
    return any(not isinstance(owner, ModuleType) or owner.__name__ == parent for owner in owners)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.by_value: list[ModuleType] = []
        self.of_main: dict[str, object] = {}  # the classes and functions, by their names there
        self.definitions: list[object] = []  # those of `__main__` and of the `by_value` modules
        self.seen_modules = set(cloudpickle.list_registry_pickle_by_value())

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            name = item.co_filename
            lines = [] if os.path.exists(name) else linecache.getlines(name)
            return _load_code, (marshal.dumps(item), lines)
        if isinstance(item, FunctionType | type) and item.__module__ not in self.seen_modules:
            self.seen_modules.add(item.__module__)
            module = sys.modules.get(item.__module__)
            if module is not None and module.__name__ == item.__module__ and must_travel(module):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        if isinstance(item, FunctionType | type) and item.__module__ == "__main__":
            path = item.__qualname__
            name = path.partition(".")[0]
            owner = getattr(sys.modules.get("__main__"), name, None)
            if owner is item or (isinstance(owner, type) and "<locals>" not in path):
                self.of_main |= {name: owner, path: item}
        reduced = super().reducer_override(item)
        if isinstance(item, FunctionType | type) and reduced is not NotImplemented:
            travelling = ("__main__", *(module.__name__ for module in self.by_value))
            # A rank that calls `spawn()` has a test module's definitions without the module.
            if item.__module__ in travelling or item.__module__ not in sys.modules:
                self.definitions.append(item)
        if isinstance(item, FunctionType) and reduced is not NotImplemented:
            submodules = reduced[2][1].get("_cloudpickle_submodules", [])
            submodules[:] = [module for module in submodules if _may_use(item, module)]
        return reduced


class _Reduced:
    """Unpickles as `function(*args)`. `args()` is asked once all before it has been pickled."""

    def __init__(self, function: Callable[..., object], args: Callable[[], Iterable[object]]):
        self._function, self._args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, tuple(self._args())


def _arrive(item: object, file: str, of_main: dict[str, Any], copies: list[object]) -> object:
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
    with _pickler(file) as pickler:
        pickler.dump(item)


def dump_for_ranks(item: object, file: IO[bytes], *, path: str) -> None:
    """Pickle `item` so that a rank can pickle its classes and functions in turn.

    What `__main__` defines gets its name there, which `torch.save` needs. The rank's own workers
    read the definitions from `path`, where the pickle must stay while they run.
    """
    with _pickler(file) as pickler:
        of_main = _Reduced(dict, lambda: [list(pickler.of_main.items())])
        copies = _Reduced(list, lambda: [list(pickler.definitions)])
        pickler.dump(_Reduced(_arrive, lambda: (item, path, of_main, copies)))


def why_unpicklable(item: object) -> str | None:
    try:
        with open(os.devnull, "wb") as nowhere:
            dump(item, nowhere)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def is_part_of(part: object, whole: object) -> bool:
    """Tell whether a pickle of `whole` has a copy of `part`."""
    with open(os.devnull, "wb") as nowhere, _pickler(nowhere) as pickler:
        with contextlib.suppress(Exception):  # whoever sends `whole` reports that
            pickler.dump(whole)
        return id(part) in pickler.memo.copy()
