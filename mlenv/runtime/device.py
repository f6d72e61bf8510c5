"""Which device and backend a rank uses.

`choose()` settles the type of device and the backend. The index may have to wait for the roll call,
which can supply the local rank; `DeviceChoice.device()` then gives the device.
"""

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
    """Return the index of this rank's GPU. It asks torch nothing.

    Args:
        values: The topology, for the local rank and the local world size.
        visible: How many GPUs this rank sees.
        launcher: It may have bound each rank to some of the node's GPUs.
        environ: The variables that show such a binding.
        place_on_gpus: How many of the node's earlier ranks are bound to the same GPUs.
        is_compared: A roll call will refuse two ranks that turn out to have the same GPU.

    Raises:
        ConfigError: The local rank is unknown, or ranks would have to share a GPU.
    """
    local_rank = values.get(LOCAL_RANK)
    local_size = values.get(LOCAL_WORLD_SIZE)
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
        if _is_chosen_by_wrapper(launcher, environ, index, is_compared=is_compared):
            return 0
    else:
        binding = launcher.gpu_binding(environ, visible)
        if binding == "own":
            return 0
        if index < visible and (local_size is None or local_size.get() <= visible):
            return index
        if binding == "some" and place_on_gpus < visible:
            return place_on_gpus
    too_large = local_rank if index >= visible else local_size
    raise ConfigError(
        f"{too_large} needs more than the {visible} visible GPU(s), and ranks never share one "
        f"silently. Start at most {visible} rank(s) on this node, make more GPUs visible, or "
        "pass init(device='cpu').",
        check="gpu",
    )


def _is_chosen_by_wrapper(
    launcher: Launcher, environ: Environment, local_rank: int, *, is_compared: bool
) -> bool:
    """Tell whether a script between the launcher and the rank may have given each rank one GPU.

    Unless a roll call will check that, the GPU's number must be the local rank.
    """
    if not launcher.shows_all_the_same_gpus:
        return False
    named = visible_gpus_named(environ)  # such as CUDA_VISIBLE_DEVICES=3
    return named != "" and (is_compared or named.endswith(f"={local_rank}"))


def parse_backends(backend: str) -> dict[str, str]:
    """Split `cpu:gloo,cuda:nccl` by device type; a plain name is filed under `""`."""
    pairs = (part.strip().lower().rpartition(":") for part in backend.split(","))
    return {device_type: name for device_type, _, name in pairs}


def backends_of(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """Return a group's backends by device type. By default, the default group's."""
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
    """Convert the argument of `init()`, or raise `ConfigError`."""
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
    """The type of device and the backend: all that is settled before the local rank is known."""

    device_type: str
    index: int | None  # if the user gave one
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
        # `choose_index()` has then trusted that each rank's only GPU is another.
        is_on_trust = (
            self.index is None and launcher.shows_all_the_same_gpus and self.visible() == 1
        )
        if self.backend == "gloo" and not is_on_trust:
            return ""  # gloo lets ranks share one on purpose
        name = physical_id(device)
        if not name and is_on_trust:
            name = visible_gpus_named(Environment(os.environ))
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
        """Return this rank's device. The arguments and errors are those of `choose_index()`."""
        module = _module(self.device_type)
        if self.device_type == "cpu" or not hasattr(module, "set_device"):
            return torch.device(self.device_type)
        visible = self.visible()
        if self.index is None:
            environ = Environment(os.environ)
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
    """Parse the argument of `init()`, and refuse a backend that this torch lacks."""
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
    """Return the type of device that these backends imply: the accelerator, if they serve it."""
    if not backends:
        return accelerator() or "cpu"
    if backends in ({"": "gloo"}, {"cpu": "gloo"}):
        return "cpu"  # without asking CUDA anything, which would rule out a later fork
    present = accelerator()
    if "" in backends:
        served = dist.Backend.backend_capability.get(backends[""], ["cpu"])
    else:
        served = list(backends)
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
    # An id that repeats, as on partitions of one GPU, tells nothing.
    return [each if ids.count(each) == 1 else "" for each in ids]


def _physical_id(properties: object) -> str:
    uuid = str(getattr(properties, "uuid", ""))
    if uuid.replace("-", "").count("0") > 24:
        uuid = ""  # a placeholder, such as the 58580000-0000-... of some AMD GPUs
    slot = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    if None in slot:
        return uuid
    domain, bus, device = slot
    return f"{uuid} at PCI {domain:x}:{bus:x}:{device:x}".strip()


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
    """Return the index of the GPU that this rank works on, in a group that someone else made.

    That is the current device. But it is 0 also where the maker has set none, or has set it in
    another thread. Then the local rank counts, if no GPU is in use yet, or only that one is.
    """
    module = _module(device_type)
    if not 0 < local_rank < module.device_count():
        return int(module.current_device())
    if not module.is_initialized():
        return local_rank
    index = int(module.current_device())
    is_elsewhere = module.memory_reserved(local_rank) and not module.memory_reserved(0)
    return local_rank if index == 0 and is_elsewhere else index
