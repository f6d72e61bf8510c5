"""Looks in a script's text for assignments to variables that torch reads on import.

This only spares a rank from starting twice. What it misses, `hidden_modules` notices while the
script runs.
"""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlenv.registry.read_on_import import is_read_on_import


class Change(NamedTuple):
    """A variable that the script may set, and where."""

    variable: str
    is_above_torch: bool  # that is, above the script's first import of it


def changes_in_script(path: str, environ: Mapping[str, str]) -> list[Change]:
    """Return what the script's own text may change in `environ`, of what is read on import."""
    nodes = _nodes_of(path)
    torchs_line = min((node.lineno for node in _imports_of_torch(nodes)), default=math.inf)
    changes = []
    for node in nodes:
        for write in _writes(node):
            if is_read_on_import(write.variable) and write.changes(environ):
                changes.append(Change(write.variable, write.value.lineno < torchs_line))
    return changes


def _nodes_of(path: str) -> list[ast.AST]:
    """Return the nodes of a script's syntax tree; none if it is broken, or plainly sets nothing."""
    try:
        with open(path, "rb") as file:
            source = file.read()
        if b"environ" not in source and b"putenv" not in source:
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will show them
            return list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def _imports_of_torch(nodes: list[ast.AST]) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or ""]
        else:
            continue
        if any(name.partition(".")[0] == "torch" for name in modules):
            yield node


class _Write(NamedTuple):
    """A place where the script sets a variable."""

    variable: str
    value: ast.expr
    is_default: bool = False  # by `setdefault()`

    def changes(self, environ: Mapping[str, str]) -> bool:
        if self.variable not in environ:
            return True
        return not self.is_default and _text(self.value) != environ[self.variable]


def _writes(node: ast.AST) -> Iterator[_Write]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Subscript) and _is_environ(target.value):
                    yield _Write(_text(target.slice), value)
        case ast.Call(ast.Attribute(_, "putenv"), [key, value]):
            yield _Write(_text(key), value)
        case ast.Call(ast.Attribute(owner, "setdefault"), [key, value]) if _is_environ(owner):
            yield _Write(_text(key), value, is_default=True)
        case ast.Call(ast.Attribute(owner, "update"), arguments, keywords) if _is_environ(owner):
            for keyword in keywords:
                yield _Write(keyword.arg or "", keyword.value)
            for argument in arguments:
                if isinstance(argument, ast.Dict):
                    for name, text in zip(argument.keys, argument.values, strict=True):
                        yield _Write(_text(name), text)


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")


def _text(node: ast.expr | None) -> str:
    """Return the value of a string literal, and nothing for any other expression."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
