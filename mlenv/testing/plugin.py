"""The pytest plugin: the `distributed` marker and the `clean_registry` fixture.

Every project that has mlenv installed loads it, so it leaves alone each test that is not ours.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from mlenv.errors import ConfigError, SpawnError
from mlenv.testing.distributed import run_distributed_test
from mlenv.testing.fakes import isolated

_MARKER = "mlenv_distributed"
_SHORT_MARKER = "distributed"  # ours too, unless the project registers one of that name
_SIZE = "_mlenv_world_size"
_OPTIONS = ("world_size", "log_from_all_ranks", "backend", "start_method", "time_limit")
# A copy of one of these might pickle, but would watch nothing.
_BOUND_TO_THIS_PROCESS = (
    pytest.CaptureFixture,
    pytest.LogCaptureFixture,
    pytest.FixtureRequest,
    pytest.WarningsRecorder,
)


def pytest_configure(config: pytest.Config) -> None:
    for name in (_SHORT_MARKER, _MARKER):
        config.addinivalue_line(
            "markers",
            f"{name}(world_size=2, ...): run the test on each rank of a process group (mlenv)",
        )


@pytest.fixture
def clean_registry() -> Iterator[None]:
    """A registry with no assignments, no launcher's variables and no `.env`."""
    with isolated({}):
        yield


def _projects_marker(config: pytest.Config) -> str | None:
    """Return the line by which the project registers a `distributed` marker of its own."""
    for line in config.getini("markers"):
        name = line.partition(":")[0].partition("(")[0].strip()
        if name == _SHORT_MARKER and "mlenv" not in line:
            return str(line)
    return None


def _our_marker(node: pytest.Item) -> pytest.Mark | None:
    """Return the closest one, under whichever name is ours in this project."""
    for marker in node.iter_markers():
        if marker.name == _MARKER:
            return marker
        if marker.name == _SHORT_MARKER and not _projects_marker(node.config):
            return marker
    return None


def _parameters(node: pytest.Item) -> dict[str, Any]:
    return dict(node.callspec.params) if hasattr(node, "callspec") else {}


def _options(marker: pytest.Mark) -> dict[str, Any]:
    return {"world_size": marker.args[0] if marker.args else 2, **marker.kwargs}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = _our_marker(metafunc.definition)
    if marker is None:
        return
    sizes = _options(marker)["world_size"]
    if isinstance(sizes, list | tuple | range):
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, sizes, ids=lambda size: f"world{size}")


def pytest_collection_finish(session: pytest.Session) -> None:
    tests = [item for item in session.items if _our_marker(item) or _starts_ranks(item)]
    if tests:
        from mlenv.testing.fixture_watch import FixtureWatch

        session.config.pluginmanager.register(FixtureWatch(tests))


def _starts_ranks(item: pytest.Item) -> bool:
    """Tell whether the test or its module names `run_distributed_test`."""
    if not isinstance(item, pytest.Function):
        return False
    code = getattr(item.function, "__code__", None)
    name = run_distributed_test.__name__
    return name in getattr(code, "co_names", ()) or hasattr(item.module, name)


def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = _our_marker(item)
    problem = _problem_with_ours(item, marker) if marker else _problem_with_projects(item)
    if problem:
        pytest.fail(problem, pytrace=False)


def _problem_with_ours(item: pytest.Item, marker: pytest.Mark) -> str | None:
    is_unittest = hasattr(getattr(item, "cls", None), "skipTest")
    if is_unittest or inspect.iscoroutinefunction(getattr(item, "obj", None)):
        return (
            f"The {marker.name} marker cannot run a unittest method or a coroutine on ranks. "
            "Call run_distributed_test() inside the test."
        )
    if len(marker.args) > 1 or marker.kwargs.keys() - set(_OPTIONS):
        problem = (
            f"mlenv's {marker.name} marker got {(*marker.args, dict(marker.kwargs))}. It takes "
            f"{', '.join(_OPTIONS)}; put several world sizes in a list."
        )
        if marker.name == _SHORT_MARKER:
            problem += " If it is the project's own marker, register it under `markers`."
        return problem
    return None


def _problem_with_projects(item: pytest.Item) -> str | None:
    """Refuse a marker that may well be meant as ours. The test would pass in one process."""
    marker = item.get_closest_marker(_SHORT_MARKER)
    if not (marker and marker.kwargs and marker.kwargs.keys() <= set(_OPTIONS)):
        return None
    line = _projects_marker(item.config) or ""
    if any(name in line for name in marker.kwargs) or not _uses_mlenv(item):
        return None
    return (
        f"The marker distributed({', '.join(marker.kwargs)}) may be mlenv's or the project's, "
        f"which registers {line!r}. For mlenv's, write {_MARKER}, or remove that line. For the "
        f"project's, name its arguments there: distributed({', '.join(marker.kwargs)}): ..."
    )


def _uses_mlenv(item: pytest.Item) -> bool:
    """Tell whether the test's module has imported anything of mlenv's."""
    module = getattr(item, "module", None)
    if module is None:
        return False
    sources = map(inspect.getmodule, vars(module).values())
    return any(source.__name__.partition(".")[0] == "mlenv" for source in sources if source)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = _our_marker(pyfuncitem)
    if marker is None:
        return None
    options = _options(marker)
    options["world_size"] = _parameters(pyfuncitem).get(_SIZE, options["world_size"])
    available = pyfuncitem.funcargs
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: available[name] for name in wanted if name in available}
    try:
        _check_fixtures(arguments, pickled=options.get("start_method") != "fork")
        results = run_distributed_test(pyfuncitem.obj, func_kwargs=arguments, **options)
    except (ConfigError, SpawnError) as error:
        if error.__cause__ and any("raises" in m.kwargs for m in pyfuncitem.iter_markers("xfail")):
            raise error.__cause__ from None  # the rank's own, whose type that marker checks
        message = str(error)
    else:
        _warn_of_results(pyfuncitem, results)
        return True
    pytest.fail(message, pytrace=False)


def _warn_of_results(item: pytest.Item, results: list[object]) -> None:
    """Warn as pytest does of any other test, since `return a == b` checks nothing."""
    __tracebackhide__ = True
    returned = [result for result in results if result is not None]
    if returned:
        category = getattr(pytest, "PytestReturnNotNoneWarning", pytest.PytestWarning)
        message = f"{item.nodeid} returned {type(returned[0])}, not None. Did you mean `assert`?"
        warnings.warn(category(message), stacklevel=1)


def _check_fixtures(arguments: dict[str, object], *, pickled: bool) -> None:
    from mlenv.launch.processes.packing import why_unpicklable

    for name, value in arguments.items():
        if isinstance(value, _BOUND_TO_THIS_PROCESS):
            reason: str | None = "it works only in pytest's own process"
        else:
            reason = why_unpicklable(value) if pickled else None
        if reason:
            raise ConfigError(
                f"The fixture {name!r} cannot be sent to the ranks ({reason}). Make the object "
                "inside the test, or have the fixture return something that can be pickled."
            )
