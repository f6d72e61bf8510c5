"""Which device and backend a rank uses."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from mlenv.core.fields import LOCAL_RANK, LOCAL_WORLD_SIZE
from mlenv.core.values import Environment, Values
from mlenv.detection.base import Launcher, visible_gpus_named
from mlenv.errors import ConfigError, call_site
from mlenv.runtime import dist, torch

_GPU_TYPES = ("cuda", "xpu")  # AMD's are "cuda" too


def choose_index(
    values: Values,
    visible: int,
    launcher: Launcher,
    environ: Environment,
    place_on_gpus: int = 0,
    *,
    is_compared: bool = True,
) -> int:
    """Return the index of this rank's GPU among `visible` ones. Pure.

    `place_on_gpus` counts the node's earlier ranks that are bound to the same ones. With
    `is_compared`, a roll call will refuse two ranks that turn out to have the same.
    """
    local_rank, local_size = values.get(LOCAL_RANK), values.get(LOCAL_WORLD_SIZE)
    if local_rank is None:
        raise ConfigError(
            f"{visible} GPU(s) are visible, but nothing supplies the local rank that would choose "
            "one. Set LOCAL_RANK, or pass init(device=...).",
            check="gpu",
        )
    index = local_rank.get()
    if visible == 1:
        # Local rank 0 cannot tell one GPU each from one for all; the other ranks object.
        if index == 0 or launcher.gives_own_gpu(environ, local_size):
            return 0
        # A wrapper may have set the variable for each rank.
        named = visible_gpus_named(environ) if launcher.shows_all_the_same_gpus else ""
        if named and (is_compared or named.endswith(f"={index}")):
            return 0
    elif (binding := launcher.gpu_binding(environ, visible)) == "own":
        return 0
    elif index < visible and (local_size is None or local_size.get() <= visible):
        return index
    elif binding == "some" and place_on_gpus < visible:
        return place_on_gpus
    needs = f"{local_rank}" if index >= visible else f"{local_size}"
    raise ConfigError(
        f"{needs} needs more than the {visible} visible GPU(s), and ranks never share one "
        f"silently. Start at most {visible} rank(s) on this node, make more GPUs visible, or "
        "pass init(device='cpu').",
        check="gpu",
    )


def parse_backends(backend: str) -> dict[str, str]:
    """Split `cpu:gloo,cuda:nccl` by device type; a plain name is filed under `""`."""
    pairs = (part.strip().lower().rpartition(":") for part in backend.split(","))
    return {device_type: name for device_type, _, name in pairs}


def backends_of(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    return parse_backends(dist.get_backend_config(group))


def _default_backend(device_type: str) -> str | None:
    """Return the backend that exchanges this device's tensors, or None if torch has none."""
    name = dist.Backend.default_device_backend_map.get(device_type)
    # The fake backend would pass every collective, and exchange nothing.
    if name not in (None, "fake", "gloo") and dist.is_backend_available(name):
        return name
    if device_type in dist.Backend.backend_capability["gloo"]:
        return "gloo"  # also CUDA without NCCL, as on Windows and Jetson
    return None


def accelerator() -> str | None:
    """Return the type of this machine's accelerator, if torch has a backend of its own for it."""
    for device_type, backend in dist.Backend.default_device_backend_map.items():
        if backend != "gloo" and _is_available(device_type, if_unknown=False):
            return device_type
    return None


def _is_available(device_type: str, *, if_unknown: bool) -> bool:
    """Tell whether torch sees such a device. Some plugins' modules cannot say."""
    module = _module(device_type)
    if module is None:
        return False
    return bool(module.is_available()) if hasattr(module, "is_available") else if_unknown


def _device_count(device_type: str) -> int:
    module = _module(device_type)
    return int(module.device_count()) if hasattr(module, "device_count") else 1


def visible_gpus() -> int:
    device_type = accelerator()
    return _device_count(device_type) if device_type else 0


def _module(device_type: str) -> Any:
    return getattr(torch, device_type, None)


def to_device(device: Any) -> torch.device:
    try:
        if isinstance(device, int) and not isinstance(device, bool):
            return torch.device(accelerator() or "cuda", device)
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"device={device!r} (from {call_site()}) is no device. Use 'cpu', 'cuda' or 'cuda:1'."
        ) from None


@dataclass(frozen=True)
class DeviceChoice:
    """All that can be settled before the local rank is known."""

    device_type: str
    index: int | None
    backend: str  # the one that serves the device, or gloo if none does
    torch_backend: str  # what init_process_group is given
    lacks_backend: bool = False

    @property
    def backends(self) -> set[str]:
        return set(parse_backends(self.torch_backend).values())

    def visible(self) -> int:
        return 0 if self.device_type == "cpu" else _device_count(self.device_type)

    def check_serves_several_ranks(self) -> None:
        """Refuse a device whose tensors no backend can exchange. A lone process may have one."""
        if self.device_type == "mps":
            raise ConfigError(
                f"device='mps' (from {call_site()}) works only in a world of one: torch cannot "
                "exchange its tensors. Start one process, or pass init(device='cpu').",
                check="gpu",
            )
        if self.lacks_backend:
            raise ConfigError(
                f"This torch has no working backend for {self.device_type} devices, and several "
                "ranks need one. Import the device's plugin before init(), or pass "
                "init(device='cpu').",
                check="gpu",
            )

    def needs_binding(self) -> bool:
        """Tell whether torch must be given the GPU as `device_id`.

        From 2.15 its NCCL backend ignores `set_device()`, and takes the local rank's GPU.
        Before that, `device_id` changes how every later group is made, and few scripts pass it.
        """
        return self.backend.startswith("nccl") and torch.__version__ >= "2.15.dev0"

    def bound_gpus(self, launcher: Launcher) -> str:
        """Name the GPUs that this rank sees, if other ranks of the node may see the same few."""
        visible = self.visible()
        if visible < 2 or launcher.gpu_binding(Environment(os.environ), visible) != "some":
            return ""
        ids = _physical_ids(self.device_type)
        return ",".join(ids) if all(ids) else ""

    def unshared_gpu(self, device: torch.device, launcher: Launcher) -> str:
        """Name this rank's GPU for the roll call, if no other rank of the host may have it."""
        is_on_trust = (
            self.index is None and launcher.shows_all_the_same_gpus and self.visible() == 1
        )
        if self.backend == "gloo" and not is_on_trust:
            return ""
        name = physical_id(device) or visible_gpus_named(Environment(os.environ)) * is_on_trust
        host = os.environ.get("NCCL_HOSTID")  # NCCL lets ranks that differ in it share one
        return f"{name} of {host}" if name and host else name

    def device(
        self,
        values: Values,
        launcher: Launcher,
        place_on_gpus: int = 0,
        *,
        is_compared: bool = True,
    ) -> torch.device:
        module = _module(self.device_type)
        if self.device_type == "cpu" or not hasattr(module, "set_device"):
            return torch.device(self.device_type)
        visible, environ = self.visible(), Environment(os.environ)
        if self.index is None:
            index = choose_index(
                values, visible, launcher, environ, place_on_gpus, is_compared=is_compared
            )
            return torch.device(self.device_type, index)
        if self.index >= visible:
            raise ConfigError(
                f"device='{self.device_type}:{self.index}' (from {call_site()}) is not among "
                f"the {visible} visible GPU(s). Pass a lower index, or none.",
                check="gpu",
            )
        return torch.device(self.device_type, self.index)


def choose(backend: str | None, device: object) -> DeviceChoice:
    """Settle device type and backend from whichever of the two was given."""
    if not dist.is_available():
        raise ConfigError("This build of torch lacks torch.distributed. Install another build.")
    backends = {} if backend is None else _checked_backends(backend)
    wanted = None if device is None else to_device(device)
    device_type = wanted.type if wanted else _device_type_for(backends)
    if device_type != "cpu" and not _is_available(device_type, if_unknown=True):
        asked = f"device={device!r}" if wanted else f"backend={backend!r}"
        raise ConfigError(
            f"{asked} (from {call_site()}) needs a {device_type} device, and torch sees none. "
            "Leave the argument out to run on the CPU.",
            check="gpu",
        )
    index = wanted.index if wanted else None
    if backend is None:
        name = _default_backend(device_type)
        if name is None:
            return DeviceChoice(device_type, index, "gloo", "gloo", lacks_backend=True)
        return DeviceChoice(device_type, index, name, name)

    name = backends.get(device_type) or backends.get("") or _default_backend(device_type)
    serves = dist.Backend.backend_capability.get(name or "", [device_type])
    if name is None or (name != "gloo" and device_type not in serves):
        raise ConfigError(
            f"backend={backend!r} (from {call_site()}) cannot serve a {device_type} device. "
            "Give only one of backend and device, or a pair that fits."
        )
    return DeviceChoice(device_type, index, name, backend.lower())


def _checked_backends(backend: object) -> dict[str, str]:
    backends = parse_backends(backend) if isinstance(backend, str) else {"": ""}
    for name in backends.values():
        if not (name and dist.is_backend_available(name)):
            usable = [b for b in ("gloo", "nccl", "xccl", "mpi") if dist.is_backend_available(b)]
            raise ConfigError(
                f"backend={backend!r} (from {call_site()}) is not in this build of torch. "
                f"Use {' or '.join(usable)}, or leave the argument out."
            )
    return backends


def _device_type_for(backends: dict[str, str]) -> str:
    if not backends:
        return accelerator() or "cpu"
    if backends in ({"": "gloo"}, {"cpu": "gloo"}):
        return "cpu"  # without asking CUDA anything, which would rule out a later fork
    present = accelerator()
    if "" not in backends:
        return present if present in backends else min(backends, key=lambda kind: kind != "cpu")
    served = dist.Backend.backend_capability.get(backends[""], ["cpu"])
    if present in served:
        return present
    return "cpu" if "cpu" in served else served[0]


def select(device: torch.device) -> None:
    """Make `device` this thread's current one."""
    if device.index is not None:
        _module(device.type).set_device(device)


def physical_id(device: torch.device) -> str:
    """Return what tells this GPU from others however they are numbered; empty if nothing does."""
    return "" if device.index is None else _physical_ids(device.type)[device.index]


def _physical_ids(device_type: str) -> list[str]:
    """Return an id for each visible device. Only a GPU is asked for its properties.

    The question starts a device's runtime, and Neuron's backend refuses one that has started.
    """
    count = _device_count(device_type)
    if device_type not in _GPU_TYPES:
        return [""] * count
    describe = _module(device_type).get_device_properties
    ids = [_physical_id(describe(index)) for index in range(count)]
    return [each if ids.count(each) == 1 else "" for each in ids]  # as on partitions of one GPU


def _physical_id(properties: object) -> str:
    uuid = str(getattr(properties, "uuid", ""))
    if uuid.replace("-", "").count("0") > 24:
        uuid = ""  # a placeholder, such as the 58580000-0000-... of some AMD GPUs
    slot = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return uuid if None in slot else f"{uuid} at PCI {slot[0]:x}:{slot[1]:x}:{slot[2]:x}".strip()


def of_existing_group(local_rank: int | None = None) -> tuple[torch.device, dict[str, str]]:
    """Return the device that someone else's group works on, and its backends by device type."""
    backends = backends_of()
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return bound, backends
    device_type = accelerator() if set(backends.values()) != {"gloo"} else None
    if device_type and backends.get(device_type, "gloo") != "gloo":
        return torch.device(device_type, _index_in_use(device_type, local_rank or 0)), backends
    return torch.device("cpu"), backends


def _index_in_use(device_type: str, local_rank: int) -> int:
    """The current device is 0 also where the group's maker has set none, or in another thread."""
    module = _module(device_type)
    if not 0 < local_rank < module.device_count():
        return int(module.current_device())
    if not module.is_initialized():
        return local_rank
    index = int(module.current_device())
    is_elsewhere = module.memory_reserved(local_rank) and not module.memory_reserved(0)
    return local_rank if index == 0 and is_elsewhere else index
