"""Torch's global switches, which the ranks get as the test's process has them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]  # which may return a context manager, to be entered


def _switches(torch: Any) -> dict[str, Switch]:
    def attribute(owner: object, name: str) -> Switch:
        return Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))

    def autocast(device: str) -> Switch:
        return Switch(
            lambda: torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            lambda dtype: torch.autocast(device, dtype or None, enabled=bool(dtype)),
        )

    def determinism() -> tuple[bool, bool]:
        warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), warns_only

    return {
        "dtype": Switch(torch.get_default_dtype, torch.set_default_dtype),
        # Only the type, since each rank has a GPU of its own.
        "device": Switch(lambda: torch.empty(0).device.type, torch.set_default_device),
        "inference": Switch(torch.is_inference_mode_enabled, torch.inference_mode),
        "grad": Switch(torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": Switch(
            determinism, lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1])
        ),
        "matmul": Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        **{f"autocast {device}": autocast(device) for device in ("cpu", "cuda")},
        **{
            f"cudnn {name}": attribute(torch.backends.cudnn, name)
            for name in ("enabled", "deterministic", "benchmark", "allow_tf32")
        },
    }


def present_modes() -> dict[str, object]:
    """Return the value of each switch; none if this process has not imported torch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    modes = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that some torch prefers another name for a switch
        for name, switch in _switches(torch).items():
            with contextlib.suppress(RuntimeError):  # a precision that was set by that other name
                modes[name] = switch.read()
    return modes


@contextlib.contextmanager
def in_modes(modes: dict[str, object]) -> Iterator[None]:
    """Set only the switches that differ, since to set some takes a slow import."""
    switches = _switches(sys.modules["torch"])
    present = present_modes() if modes else {}
    with contextlib.ExitStack() as entered:
        for name, value in modes.items():
            if value == present.get(name):
                continue
            if context := switches[name].write(value):
                entered.enter_context(context)
        yield
