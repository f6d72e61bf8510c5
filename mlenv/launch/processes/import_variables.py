"""The variables that torch and its libraries read on import, and whether a script sets one."""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"  # for `torch.cuda.is_available()`

# Whole families, since C++ reads many of them. One too many costs only a slower start.
_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "ONEDNN_", "DNNL_"),
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_", "FX_", "TRITON_"),
    *("NPY_", "NUMPY_", "SYMPY_", "MPMATH_", "TQDM_"),
)
# Of those families, what scripts and libraries often set, and is read only when it is needed.
_LATER_PREFIXES = ("TORCHELASTIC_", "TORCH_NCCL_", "TORCH_FR_")
_LATER_NAMES = (
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST", ASK_WITHOUT_CUDA),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),  # scikit-learn's, for a runtime of its own
)


def is_read_on_import(variable: str) -> bool:
    if variable in _LATER_NAMES or variable.startswith(_LATER_PREFIXES):
        return False
    return variable.startswith(_PREFIXES)


class Change(NamedTuple):
    variable: str
    is_above_torch: bool


def changes_in_script(path: str, environ: Mapping[str, str]) -> list[Change]:
    """Return what the script's own text may change in `environ`, of what is read on import.

    This only spares a rank from starting twice. What it misses is noticed while the script runs.
    """
    try:
        with open(path, "rb") as file:
            source = file.read()
        if b"environ" not in source and b"putenv" not in source:
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will show them
            nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    torchs_line = min(filter(None, map(_line_of_torchs_import, nodes)), default=math.inf)
    return [
        Change(write.variable, write.line < torchs_line)
        for node in nodes
        for write in _writes(node)
        if is_read_on_import(write.variable) and write.changes(environ)
    ]


class _Write(NamedTuple):
    variable: str
    value: ast.expr
    is_default: bool = False

    @property
    def line(self) -> int:
        return self.value.lineno

    def changes(self, environ: Mapping[str, str]) -> bool:
        if self.variable not in environ:
            return True
        return not self.is_default and _text(self.value) != environ[self.variable]


def _line_of_torchs_import(node: ast.AST) -> int | None:
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        modules = [node.module or ""]
    else:
        return None
    return node.lineno if any(name.partition(".")[0] == "torch" for name in modules) else None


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
            yield from (_Write(keyword.arg or "", keyword.value) for keyword in keywords)
            for argument in arguments:
                if isinstance(argument, ast.Dict):
                    yield from map(_Write, map(_text, argument.keys), argument.values)


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")


def _text(node: ast.expr | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
