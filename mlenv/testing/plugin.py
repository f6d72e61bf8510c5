"""The pytest plugin: the `distributed` marker and the `clean_registry` fixture.

Every project that has mlenv installed loads it, so it leaves alone each test that is not ours.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import pytest

from mlenv.testing.fakes import isolated

_MARKER = "mlenv_distributed"
_SHORT_MARKER = "distributed"  # ours too, unless the project registers one of that name
_SIZE = "_mlenv_world_size"
_OPTIONS = ("world_size", "log_from_all_ranks", "backend", "start_method", "time_limit")


def pytest_configure(config: pytest.Config) -> None:
    for name in (_SHORT_MARKER, _MARKER):
        config.addinivalue_line(
            "markers",
            f"{name}(world_size=2, ...): run the test on each rank of a process group (mlenv)",
        )


@pytest.fixture
def clean_registry(pytestconfig: pytest.Config) -> Iterator[None]:
    """A registry with no assignments, no launcher's variables and no `.env`."""
    # A marked test's ranks were started from a clean one, and must keep their place in the job.
    with contextlib.nullcontext() if _is_rank(pytestconfig) else isolated({}):
        yield


def _is_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("mlenv-rank")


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
    if _is_rank(session.config) or not any(map(_ranks_options, session.items)):
        return
    from mlenv.testing.marked import MarkedTests  # which few projects need

    # Being the last to be registered, it is the first to be offered each test.
    session.config.pluginmanager.register(MarkedTests(_ranks_options))


def _ranks_options(item: pytest.Item) -> dict[str, Any] | None:
    """Return the options of the test's ranks, if it has a sound marker of ours."""
    marker = _our_marker(item)
    if marker is None or _problem_with_ours(marker):
        return None
    options = _options(marker)
    options["world_size"] = _parameters(item).get(_SIZE, options["world_size"])
    return options


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Refuse a test that is meant for ranks, but is about to run in this process alone."""
    if _is_rank(item.config):
        return
    marker = _our_marker(item)
    if marker is None:
        problem = _problem_with_projects(item)
    else:
        problem = _problem_with_ours(marker) or (
            f"The {marker.name} marker has come too late to start ranks, or another plugin has "
            "taken over this test. Call run_distributed_test() inside the test."
        )
    if problem:
        pytest.fail(problem, pytrace=False)


def _problem_with_ours(marker: pytest.Mark) -> str | None:
    if len(marker.args) <= 1 and marker.kwargs.keys() <= set(_OPTIONS):
        return None
    problem = (
        f"mlenv's {marker.name} marker got {(*marker.args, dict(marker.kwargs))}. It takes "
        f"{', '.join(_OPTIONS)}; put several world sizes in a list."
    )
    if marker.name == _SHORT_MARKER:
        problem += " If it is the project's own marker, register it under `markers`."
    return problem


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
