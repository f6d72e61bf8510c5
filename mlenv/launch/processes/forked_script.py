"""The work of a forked rank of `mlenv run`: a script or a module, run as `python` would."""

from __future__ import annotations

import builtins
import os
import sys
import types
import zipfile
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from mlenv.launch.processes import bound_group, python_private
from mlenv.launch.processes.folder import Folder


def run_module(folder: Folder, index: int, listener: int) -> None:
    """Run the module that `sys.argv` names, as `python -m` does."""
    bound_group.hold_for_ddp()
    name = sys.argv[0]
    _empty_main()
    sys.argv[0] = "-m"  # while the module is looked for
    python_private.run_module_as_main(name, sets_argv=True)


def run_script(folder: Folder, index: int, listener: int) -> None:
    """Run the file that `sys.argv` names, as `python` does.

    `runpy.run_path()` would take `__main__` away while threads and exit handlers still need it.
    """
    bound_group.hold_for_ddp()
    path = os.path.abspath(sys.argv[0])
    main = _empty_main()
    if is_bundle(path):  # which is first in `sys.path`
        python_private.run_module_as_main("__main__", sets_argv=False)
        return
    names = vars(main)
    names["__file__"] = path
    names["__cached__"] = None
    if path.endswith(".pyc"):
        names["__loader__"] = SourcelessFileLoader("__main__", path)
        code = names["__loader__"].get_code("__main__")
    else:
        names["__loader__"] = SourceFileLoader("__main__", path)
        source = names["__loader__"].get_data(path)
        code = compile(source, path, "exec", dont_inherit=True)  # the loader would cache it
    exec(code, names)


def is_bundle(path: str) -> bool:
    """Tell whether `path` is a directory or an archive, whose `__main__.py` Python would run."""
    return os.path.isdir(path) or zipfile.is_zipfile(path)


def _empty_main() -> types.ModuleType:
    """Empty `__main__` for the script. A new one would not do: `multiprocessing` holds this one."""
    main = sys.modules["__main__"]
    vars(main).clear()
    vars(main).update(vars(types.ModuleType("__main__")), __builtins__=builtins)
    return main
