"""The pytest plugin: the `distributed` marker and the `clean_registry` fixture."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import pytest

from mlenv.errors import ConfigError, SpawnError
from mlenv.testing.distributed import run_distributed_test
from mlenv.testing.fakes import isolated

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
    config.addinivalue_line(
        "markers",
        "distributed(world_size=2, ...): run the test on each rank of a process group (mlenv)",
    )


@pytest.fixture
def clean_registry() -> Iterator[None]:
    """A registry with no assignments, no launcher's variables and no `.env`."""
    with isolated({}):
        yield


def _options(marker: pytest.Mark) -> dict[str, Any]:
    if len(marker.args) > 1 or marker.kwargs.keys() - set(_OPTIONS):
        pytest.fail(
            f"The distributed marker got {(*marker.args, dict(marker.kwargs))}. It takes "
            f"{', '.join(_OPTIONS)}; put several world sizes in a list.",
            pytrace=False,
        )
    return {"world_size": marker.args[0] if marker.args else 2, **marker.kwargs}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("distributed")
    if marker and isinstance(sizes := _options(marker)["world_size"], list | tuple | range):
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, sizes, ids=lambda size: f"world{size}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not item.get_closest_marker("distributed"):
        return
    function = getattr(item, "obj", None)
    is_unittest = hasattr(getattr(item, "cls", None), "skipTest")
    if is_unittest or inspect.iscoroutinefunction(function):
        pytest.fail(
            "The distributed marker cannot run a unittest method or a coroutine on ranks. "
            "Call run_distributed_test() inside the test.",
            pytrace=False,
        )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("distributed")
    if marker is None:
        return None
    options, available = _options(marker), pyfuncitem.funcargs
    if hasattr(pyfuncitem, "callspec"):
        options["world_size"] = pyfuncitem.callspec.params.get(_SIZE, options["world_size"])
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: available[name] for name in wanted if name in available}
    try:
        _check_fixtures(arguments, pickled=options.get("start_method") != "fork")
        run_distributed_test(pyfuncitem.obj, func_kwargs=arguments, **options)
    except (ConfigError, SpawnError) as error:
        if error.__cause__ and any("raises" in m.kwargs for m in pyfuncitem.iter_markers("xfail")):
            raise error.__cause__ from None
        message = str(error)
    else:
        return True
    pytest.fail(message, pytrace=False)


def _check_fixtures(arguments: dict[str, object], *, pickled: bool) -> None:
    from mlenv.launch.packing import why_unpicklable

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
