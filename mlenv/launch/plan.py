"""What the ranks of `mlenv run` run, and what is worth importing for it before the fork."""

from __future__ import annotations

import ast
import os
import re
import shutil
import sys
import warnings
from collections.abc import Sequence

from mlenv.errors import ConfigError
from mlenv.launch import work as tasks
from mlenv.launch.flags import Flags
from mlenv.registry.current import current

_COMPILERS_VARIABLE = re.compile("INDUCTOR_|DYNAMO_|TORCH_COMPILE|TRITON_")
_LOADS_COMPILER = re.compile("optim|compile|DataParallel|fsdp|_dynamo|_inductor|export")
_KNOWN_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "mlenv"}


def choose_work(flags: Flags, command: Sequence[str]) -> tasks.Script | tasks.Program:
    module, program = flags.get("module"), flags.get("no-python")
    if flags.get("run-path"):  # which outranks both under torchrun
        module = program = None
    if module and program:
        raise ConfigError(f"{program} runs a program, and {module} a module. Remove one of them.")
    if not (module or program or os.path.exists(command[0])):
        raise ConfigError(f"there is no file {command[0]!r}. Name a script, or a module with -m.")
    if not program and (python := os.environ.get("PYTHON_EXEC")):  # as under torchrun
        command = [python, "-u", *["-m"] * bool(module), *command]
    elif not program:
        return tasks.Script(command[0], bool(module))
    if not shutil.which(command[0]):
        raise ConfigError(
            f"{command[0]!r} (from {program or 'PYTHON_EXEC'}) is no program that can be run. "
            "Check its path and permissions; one in this directory needs ./ in front."
        )
    return tasks.Program(command)


def path_for(script: tasks.Script) -> list[str]:
    """Return the `sys.path` that `python` would give the script."""
    if getattr(sys.flags, "safe_path", False) or sys.flags.isolated:
        return sys.path
    if script.is_module:
        return [os.getcwd(), *sys.path[1:]]
    if tasks.is_bundle(script.target):
        return sys.path[1:]  # runpy adds the bundle
    return [os.path.dirname(os.path.realpath(script.target)), *sys.path[1:]]


def should_preload_compiler(script: tasks.Script, path: Sequence[str]) -> bool:
    """Yes, unless the script plainly has no use for it, or sets it up. A wrong yes costs time."""
    source = _source(script, path)
    texts = [source or "", *(file.text for file in current().inputs.dotenv.files)]
    if any(map(_COMPILERS_VARIABLE.search, texts)):
        return False
    return source is None or _may_load_compiler(source)


def _source(script: tasks.Script, path: Sequence[str]) -> str | None:
    stems = [os.path.join(directory, *script.target.split(".")) for directory in path]
    modules = [f"{stem}{end}" for stem in stems for end in (f"{os.sep}__main__.py", ".py")]
    for name in filter(os.path.isfile, modules if script.is_module else [script.target]):
        try:
            with open(name, errors="replace") as file:
                return file.read()
        except OSError:
            break
    return None


def _may_load_compiler(source: str) -> bool:
    """It may if it uses a name like `optim`, or imports a module that we know nothing of."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks give them
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return False
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." * n.level + (n.module or "") for n in nodes if isinstance(n, ast.ImportFrom)]
    words = [getattr(node, part, "") for node in nodes for part in ("attr", "id", "name", "module")]
    if _LOADS_COMPILER.search(" ".join(map(str, words))):
        return True
    return any(name.partition(".")[0] not in _KNOWN_PACKAGES for name in names)
