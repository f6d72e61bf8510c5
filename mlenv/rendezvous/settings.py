"""What must be the same on every rank: users' variables, and some of torch's settings."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from types import EllipsisType
from typing import NamedTuple

import torch
import torch.distributed as dist

from mlenv.core.fields import is_digits
from mlenv.core.values import Value, without_other_keys
from mlenv.core.wording import grouped, listed, name_ranks
from mlenv.registry.current import current
from mlenv.registry.declaration import AnyDeclaration
from mlenv.registry.resolution import DEFAULT
from mlenv.rendezvous.network import named_for_gloo


def shared_settings(backends: Collection[str], world_size: int) -> str:
    """Return this rank's, as `disagreement()` reads them."""
    declared = [each for each in current().data.declared.values() if each.same_on_all_ranks]
    settings = [_declared(declaration) for declaration in declared]
    environ = current().inputs.assigned
    for variable, what, effect in _torch_settings(backends, world_size):
        text = os.environ.get(variable)
        source = (environ.source(variable) or "the environment") if text else ""
        settings.append(Setting.of(what, str(effect), without_other_keys(text or "unset"), source))
    return encode(settings)


def _declared(declaration: AnyDeclaration) -> Setting:
    name = declaration.name
    if value := current().setting(declaration.field):
        shown = without_other_keys(value.text)
        return Setting.of(name, _canonical(value.get(), value), shown, value.origin)
    if isinstance(declaration.default, EllipsisType):
        return Setting.of(name, "", "unset", "")
    shown = declaration.conversion.format(declaration.default)
    return Setting.of(name, _canonical(declaration.default, None), shown, f"the {DEFAULT}")


def _canonical(item: object, value: Value[object] | None) -> str:
    """Return a text that is the same in every process for equal values."""
    if isinstance(item, enum.Enum):
        return item.name
    if isinstance(item, float) and item.is_integer():
        return str(int(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping | Set):
        parts = item.items() if isinstance(item, Mapping) else item
        return str(sorted(_canonical(part, value) for part in parts))
    if isinstance(item, list | tuple):
        return str([_canonical(part, value) for part in item])
    if " at 0x" in repr(item) and not isinstance(item, str):  # it says nothing but an address
        return value.text if value else ""
    return repr(item)


def _is_on(variable: str, default: str = "0") -> bool:
    return os.environ.get(variable, default).lower() in ("1", "y", "yes", "t", "true")


def _torch_settings(backends: Collection[str], size: int) -> Iterator[tuple[str, str, object]]:
    """Yield a variable, the name for what must agree, and its effect on this rank."""

    def plain(variable: str, effect: object) -> tuple[str, str, object]:
        return variable, variable, effect

    yield plain("TORCH_DISTRIBUTED_DEBUG", dist.get_debug_level() == dist.DebugLevel.DETAIL)
    yield plain("TORCH_DIST_INIT_BARRIER", os.environ.get("TORCH_DIST_INIT_BARRIER") == "1")
    if "torchcomms" in sys.modules:
        yield plain("TORCH_DISTRIBUTED_USE_TORCHCOMMS", _is_on("TORCH_DISTRIBUTED_USE_TORCHCOMMS"))
    if "gloo" in backends:
        interfaces = "GLOO_SOCKET_IFNAME"
        yield interfaces, f"The number of interfaces in {interfaces}", gloo_interface_count()
        usual = "TCP" if sys.platform == "linux" else "UV"
        yield plain("GLOO_DEVICE_TRANSPORT", os.environ.get("GLOO_DEVICE_TRANSPORT") or usual)
        yield plain("TORCH_GLOO_LAZY_INIT", gloo_connects_lazily())
        numbering = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"
        yield plain(numbering, os.environ.get(numbering) in ("1", "True"))
    if "nccl" in backends:
        if torch.__version__ >= "2.15.dev0":
            yield plain("TORCH_DIST_USE_NCCL2", os.environ.get("TORCH_DIST_USE_NCCL2") != "0")
        yield plain("TORCH_NCCL_BCAST_UNIQUEID", _is_on("TORCH_NCCL_BCAST_UNIQUEID", "1"))
        per_root = os.environ.get("TORCH_NCCL_RANKS_PER_ROOT", "")
        roots = math.ceil(size / (int(per_root) if is_digits(per_root) and int(per_root) else 128))
        yield plain("TORCH_NCCL_RANKS_PER_ROOT", roots)


def gloo_interface_count() -> int:
    return len(named_for_gloo()) or 1


def gloo_connects_lazily() -> bool:
    return _is_on("TORCH_GLOO_LAZY_INIT") and torch.__version__ >= "2.8"


_LONGEST_SHOWN = 80
_MOST_LISTED = 4  # of settings, and of values for each


class Setting(NamedTuple):
    name: str
    digest: str  # of what is compared
    shown: str
    source: str

    @classmethod
    def of(cls, name: str, compared: str, text: str, source: str) -> Setting:
        digest = hashlib.sha256(compared.encode(errors="backslashreplace")).hexdigest()[:16]
        shown = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
        return cls(name, digest, shown, source)


def encode(settings: Iterable[Setting]) -> str:
    return json.dumps(list(settings), separators=(",", ":"))


def _decode(text: str) -> list[Setting]:
    try:
        return [Setting(*map(str, entry)) for entry in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return []


def disagreement(texts_by_rank: Mapping[int, str]) -> str | None:
    """Compare each setting among the ranks that have it."""
    ranks_by_text = grouped((text, rank) for rank, text in sorted(texts_by_rank.items()))
    by_name: dict[str, dict[Setting, list[int]]] = defaultdict(lambda: defaultdict(list))
    for text, ranks in ranks_by_text.items():
        for setting in _decode(text):
            by_name[setting.name][setting] += ranks
    differences = [
        f"{name} differs: {_describe(variants)}."
        for name, variants in by_name.items()
        if len({setting.digest for setting in variants}) > 1
    ]
    if not differences:
        return None
    return f"{listed(differences, ' ', _MOST_LISTED)} Give every rank the same."


def _describe(variants: Mapping[Setting, list[int]]) -> str:
    # One of each value first, so that a cut list still shows a difference.
    firsts = {setting.digest: setting for setting in reversed(list(variants))}
    parts = [
        f"{each.shown}{each.source and f' (from {each.source})'} on {name_ranks(variants[each])}"
        for each in sorted(variants, key=lambda setting: firsts[setting.digest] is not setting)
    ]
    return listed(parts, "; ", 2 * _MOST_LISTED)
