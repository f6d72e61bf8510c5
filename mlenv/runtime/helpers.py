"""Small things that every distributed script needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from mlenv.errors import ConfigError, NotSetError, call_site
from mlenv.registry.current import current
from mlenv.registry.getters import (
    get_local_rank_optional,
    get_world_size,
    is_local_master,
    is_master,
)
from mlenv.registry.state import usable_group
from mlenv.registry.topology import current_values
from mlenv.registry.torch_bridge import traceable
from mlenv.runtime import device
from mlenv.runtime.session import open_session, parents_context

if TYPE_CHECKING:
    import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@traceable
def get_device() -> torch.device:
    """Return this rank's device; before `init()`, the one that it would choose."""
    if (session := open_session()) and session.is_live():
        return session.context.device
    if usable_group() is not None:
        return device.of_existing_group(get_local_rank_optional())[0]
    if context := parents_context():
        return context.device
    resolution, values = current_values()
    return device.place(None, None).device(values, resolution.launcher_in_use())


def has_peers(helper: str) -> bool:
    if usable_group() is not None:
        return get_world_size() > 1
    if current().resolution.is_alone():
        return False
    raise NotSetError(
        f"{helper} at {call_site()} needs a process group, and this process is one of several "
        "with none. Call init() first; a rank's child, such as a DataLoader worker, cannot."
    )


@overload
def master_only(
    function: Callable[_Parameters, _Result], *, local: bool = False
) -> Callable[_Parameters, _Result | None]: ...
@overload
def master_only(
    *, local: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result | None]]: ...
def master_only(
    function: Callable[..., object] | None = None, *, local: bool = False
) -> Callable[..., object]:
    """Make `function` run only on rank 0, or each local rank 0, and return None elsewhere."""
    if function is None:
        return functools.partial(master_only, local=local)
    if not callable(function):
        raise ConfigError(
            f"master_only({function!r}) at {call_site()} got no function. Write @master_only or "
            "@master_only(local=True)."
        )

    @functools.wraps(function)
    def on_rank_0(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs) if (is_local_master if local else is_master)() else None

    return on_rank_0


def print_master(*args: object, **kwargs: Any) -> None:
    """`print` on rank 0."""
    if is_master():
        print(*args, **kwargs)
