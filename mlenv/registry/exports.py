"""What goes into `os.environ`: every key of `.env` for `load_dotenv()`, and less for `init()`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from mlenv.core.fields import LAUNCHER, STANDARD_VARIABLES, WORLD_SIZE, Field
from mlenv.core.values import Values, significant
from mlenv.registry import dotenv_file
from mlenv.registry.current import inputs_of
from mlenv.registry.dotenv_file import TORCH_PREFIXES, Dotenv, is_ours
from mlenv.registry.dotenv_syntax import Entry
from mlenv.registry.precedence import apply_precedence, is_laptop_only
from mlenv.registry.resolution import DEFAULT, Resolution
from mlenv.registry.state import Texts, state
from mlenv.registry.torch_bridge import default_group
from mlenv.registry.warnings import about_dotenv, ignoring_loopback


def load_dotenv(path: str | os.PathLike[str] | None = None, *, override: bool = False) -> None:
    """Export every key of a `.env` file. With `override=True` it beats the environment.

    A launcher's identity and torchrun's endpoint are never replaced.
    """
    if dotenv_file.is_disabled():
        return
    if path is None:
        found = dotenv_file.find(state.data.import_directory).path
    else:
        found = dotenv_file.require(os.fspath(path), "load_dotenv()")
    if found is None:
        return
    try:
        file = dotenv_file.read(found, override=override)
    except OSError as error:
        raise dotenv_file.unreadable(found, error) from None
    # Lines that are meant for other tools need not parse.
    entries = {e.key: e for e in file.contents().entries if is_ours(e.key) or not e.is_broken}

    state.close_dead_session()
    with state.lock:
        earlier = Dotenv() if path is None and state.data.dotenv is None else state.dotenv()
        dotenv, snapshot = earlier.with_file(file), state.snapshot()
        loaded = snapshot._replace(data=snapshot.data._replace(dotenv=dotenv))
        resolution = apply_precedence(inputs_of(loaded, default_group()))
        wanted = [e for e in entries.values() if _may_export(e, resolution, override)]
        texts, warnings = _checked(wanted, resolution)
        state.load(dotenv, texts)
    warnings += _catch_up(texts, snapshot.environ.texts)
    for message in (*about_dotenv(dotenv, state.data.declared), *warnings):
        state.warn_once(message)


def export_torch_settings(resolution: Resolution) -> None:
    entries = resolution.inputs.dotenv.entries(*TORCH_PREFIXES).values()
    ours = [entry for entry in entries if entry.key.startswith(TORCH_PREFIXES) and entry.text]
    texts, warnings = _checked([e for e in ours if not os.environ.get(e.key)], resolution)
    state.export(texts)
    for message in (*warnings, *_catch_up(texts, {})):
        state.warn_once(message)


def export_topology(values: Values, resolution: Resolution) -> None:
    if values[WORLD_SIZE].get() > 1:
        stated = values.where(lambda value: value.source != DEFAULT)
        state.export_topology(stated, resolution.launcher()[0])


def _may_export(entry: Entry, resolution: Resolution, override: bool) -> bool:
    field = STANDARD_VARIABLES.get(entry.key)
    if field is None:
        is_overruled = entry.key == LAUNCHER.variable and entry.text and not resolution.forced
        return not is_overruled and (override or entry.key not in os.environ)
    is_set = significant(entry.key, os.environ.get(entry.key)) is not None
    is_admitted = field in resolution.dotenv.values and significant(entry.key, entry.text)
    return bool(is_admitted) and state.session is None and (override or not is_set)


def _checked(entries: list[Entry], resolution: Resolution) -> tuple[Texts, list[str]]:
    """Return what to export for `entries`, and a warning for each that would break this job."""
    texts, warnings = {}, []
    for entry in entries:
        field = STANDARD_VARIABLES.get(entry.key)
        value = entry.value(
            field or Field(entry.key, entry.key, str, secret=not is_ours(entry.key))
        )
        if is_laptop_only(value, resolution):
            warnings.append(ignoring_loopback(value))
        else:
            parsed = value.get()
            texts[entry.key] = str(parsed) if field else entry.text, entry.source
    return texts, warnings


# The variables that torch reads once, on import, and for which `.env` may come too late

_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
# By module, how the names begin after `TORCH_`. It reads no NCCL_* or GLOO_* on import.
_READ_ON_IMPORT = {
    "torch": "ALLOW_TF32_ BLAS_ LINALG_ ROCM_FA_ CPP_LOG_LEVEL SHOW_CPP_ CUSTOM_TERMINATE VITAL "
    "USE_RTLD_ LOGS TRACE DTRACE ENRICH_ FAKE_TENSOR_DEBUG CUDA_SANITIZER CUDAGRAPH_GC "
    "DEVICE_BACKEND_ PYTHON_NATIVE_ DISTRIBUTED_DEBUG DISTRIBUTED_USE_TORCHCOMMS "
    "DISTRIBUTED_COMPILE_ DISTRIBUTED_PIPELINE_ COMPILE_STROBELIGHT COMPILE_JOB_ID COMPILE_STICKY_ "
    "COMPILE_CACHE_ COMPILE_FORCE_ COMPILE_ON_ONE_ COMPILE_DYNAMIC_ COMPILE_UNBACKED_ "
    "COMPILE_DEBUG",
    "torch._dynamo": "COMPILE_ COMPILER_ DYNAMO_ FAKE_TENSOR_ CACHING_PRECOMPILE STRICT_PRECOMPILE "
    "ONNX_EXPERIMENTAL_",
}

# What an earlier `init()` exported before the import. Like the import, this outlasts `reset()`.
_in_time: dict[str, str] = {}


def has_been_read(variable: str) -> bool:
    starts = " ".join(text for module, text in _READ_ON_IMPORT.items() if module in sys.modules)
    return variable.startswith(tuple(f"TORCH_{start}" for start in starts.split()))


def _catch_up(exported: Texts, before: Mapping[str, str]) -> list[str]:
    """Have torch take up what was just exported. Return a warning for each that it cannot."""
    warnings = []
    for variable, (text, source) in exported.items():
        is_known = text in (before.get(variable, ""), _in_time.get(variable))
        if is_known or not variable.startswith("TORCH_"):
            continue
        if not has_been_read(variable):
            _in_time[variable] = text
        elif variable == _DEBUG:
            try:
                sys.modules["torch.distributed"].set_debug_level_from_env()
            except (ValueError, RuntimeError):
                warnings.append(f"{_DEBUG} (from {source}) is ignored. Use OFF, INFO or DETAIL.")
        else:
            warnings.append(
                f"{variable} (from {source}) comes too late, since torch has read it on import. "
                "Set it in the environment that starts the job."
            )
    return warnings
