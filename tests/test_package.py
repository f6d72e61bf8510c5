"""The package as a whole: what it promises, what it imports, and that it installs."""

import ast
import dataclasses
import graphlib
import importlib
import inspect
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from support import PYTHON, ROOT, TESTS, TRAIN, assert_trained

import mlenv
import mlenv.testing

PROGRAMS = Path(__file__).with_name("programs")

# Each may import from those before it.
LAYERS = ["detection", "registry", "runtime", "launch", "testing", "cli"]
# `init()` loads these, and they use its parts.
BESIDE_RUNTIME = ["rendezvous", "job", "values"]


def describe(name, item):
    if isinstance(item, type) and issubclass(item, Exception):
        return f"{name}: {', '.join(base.__name__ for base in item.__bases__)}"
    if dataclasses.is_dataclass(item):
        return f"{name}: {'; '.join(f'{f.name}: {f.type}' for f in dataclasses.fields(item))}"
    return name + re.sub(r"(?<=[:>] )'([^']*)'", r"\1", str(inspect.signature(item)))


def test_the_public_surface_is_pinned():
    """A line of public_surface.txt may be added or gain an optional parameter, and never go."""
    lines = [describe(n, getattr(mlenv.env, n)) for n in mlenv.env.__all__ if n != "Variable"]
    members = {n: m for n, m in vars(mlenv.Variable).items() if not n.startswith("_")}
    lines += [describe(f"Variable.{n}", getattr(m, "fget", m)) for n, m in members.items()]
    lines += [describe(f"testing.{n}", getattr(mlenv.testing, n)) for n in mlenv.testing.__all__]
    assert lines == (TESTS / "public_surface.txt").read_text().splitlines()
    assert all(getattr(mlenv, name) is getattr(mlenv.env, name) for name in mlenv.env.__all__)


def test_each_public_name_is_the_one_that_type_checkers_see():
    for node in ast.walk(ast.parse(Path(mlenv.env.__file__).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlenv"):
            module = importlib.import_module(node.module)
            assert all(
                getattr(mlenv.env, each.name) is getattr(module, each.name) for each in node.names
            )


def test_the_registry_imports_neither_torch_nor_dotenv(processes):
    source = """
        import sys, mlenv, mlenv.cli, mlenv.testing
        mlenv.get_rank(), mlenv.set_rank(0), mlenv.topology(), mlenv.is_initialized()
        mlenv.declare("LR", float, default=1).get()
        mlenv.barrier(), mlenv.get_time_left(), mlenv.cli.main(["show"])
        print("heavy:", *{"torch", "dotenv", "cloudpickle", "pytest"} & sys.modules.keys())
    """
    assert processes.python(source).succeeds().endswith("heavy:\n")


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mlenv").rglob("*.py")
}


def imports(module):
    """Yield all that a module imports: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def layer_of(module):
    package = module.removeprefix("mlenv.").partition(".")[0]
    if package in ("mlenv", "env", "group"):  # the public face, which `testing` and `cli` may use
        return LAYERS.index("testing")
    if package == "__main__":
        return len(LAYERS)
    if package in BESIDE_RUNTIME:
        return LAYERS.index("runtime")
    return LAYERS.index(package) if package in LAYERS else -1


def test_no_layer_imports_from_above():
    for module in MODULES:
        imported = set(imports(module))
        assert not [m for m in imported & MODULES.keys() if layer_of(m) > layer_of(module)], module
        if layer_of(module) <= LAYERS.index("registry"):
            assert not [m for m in imported if m.startswith("torch")], module


def test_the_getters_do_not_load_the_running_job(processes):
    source = "import sys, mlenv; mlenv.get_rank(), mlenv.is_master(); print(*sys.modules)"
    assert not re.search(r"mlenv\.(runtime|rendezvous)", processes.python(source).succeeds())


def test_the_getters_load_no_slow_module_of_the_standard_library(processes):
    source = """
        import sys
        at_start = set(sys.modules)
        import mlenv
        mlenv.get_rank()
        print(*sys.modules.keys() - at_start)
    """
    loaded = set(processes.python(source).succeeds().split())
    assert not loaded & {"dataclasses", "inspect", "logging", "socket", "subprocess", "traceback"}


def test_no_imports_form_a_circle():
    graph = {module: set(imports(module)) & MODULES.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_subclass_of_a_foreign_class_has_a_private_name_that_could_clash():
    """Python 3.13 gave `Thread` a `_handle`."""
    ours = [
        m for name in MODULES if "__main__" not in name for m in [importlib.import_module(name)]
    ]
    for kind in {item for module in ours for item in vars(module).values() if type(item) is type}:
        foreign = [b for b in kind.__mro__ if not b.__module__.startswith(("mlenv", "typing"))]
        if kind.__module__.startswith("mlenv") and set(foreign) - {object, tuple}:
            assert not re.findall(r"(?:self\.|def )(_[a-z]\w*)", inspect.getsource(kind)), kind


def test_types_follow_from_fields_and_declarations(processes):
    """Strict mypy also fails on an `ignore` that is not needed, so each marks an error it finds."""
    source = PROGRAMS / "typed.py"
    options = ("--strict", "--cache-dir", ROOT / ".mypy_cache", source)
    assert "no issues" in processes.start("mypy", *options, cwd=ROOT).succeeds()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(processes, origin):
    source, target = Path("source").resolve(), Path("installed").resolve()
    shutil.copytree(ROOT / "mlenv", source / "mlenv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        processes.start(PYTHON, "-m", "build", "--wheel", "--no-isolation", source).succeeds()
        (requirement,) = (source / "dist").iterdir()
    else:
        commit = "git init -q; git add .; git -c user.name=t -c user.email=t@t.invalid commit -qm t"
        processes.start("sh", "-c", commit, cwd=source).succeeds()
        requirement = f"git+{source.as_uri()}"
    install = ("pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
    processes.start(PYTHON, "-m", *install, "--target", target, requirement).succeeds()
    shutil.rmtree(source)
    assert (target / "mlenv" / "py.typed").exists()

    # -S keeps out the .pth file that leads to the checkout.
    variables = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    # One origin is enough to train on; the other need only give the same files.
    files = sorted(path.relative_to(target) for path in (target / "mlenv").rglob("*.py"))
    assert files == sorted(path.relative_to(ROOT) for path in MODULES.values())
    if origin == "git":
        return
    command = (PYTHON, "-S", target / "bin" / "mlenv", "run", "-n", 2, shutil.copy(TRAIN, "."))
    assert_trained(processes.start(*command, variables=variables).succeeds(), 2, "mlenv")


@pytest.mark.life
def test_what_loads_torch_on_first_use_does_not_on_import(processes):
    """Python 3.15 looks up the annotations of a dataclass, for one."""
    lazy = re.compile(r"^from mlenv.runtime import .*\b(torch|dist)\b", re.MULTILINE)
    eager = re.compile(r"^(import|from) torch\b", re.MULTILINE)
    sources = {name: path.read_text() for name, path in MODULES.items()}
    names = [name for name, text in sources.items() if lazy.search(text) and not eager.search(text)]
    source = f"import sys, mlenv.launch.agent, {', '.join(names)}; print('torch' in sys.modules)"
    assert len(names) > 10 and processes.python(source).succeeds() == "False\n"
