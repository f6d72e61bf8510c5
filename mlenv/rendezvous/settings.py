"""What must be the same on every rank: users' variables, and some of torch's settings.

Each rank posts `shared_settings()` in the roll call, and the master looks for a `disagreement()`.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from types import EllipsisType
from typing import NamedTuple

import torch
import torch.distributed as dist

from mlenv.core.fields import is_digits
from mlenv.core.secrets import mask
from mlenv.core.values import Value, censored
from mlenv.core.wording import grouped, listed, name_ranks
from mlenv.registry.current import current
from mlenv.registry.declaration import AnyDeclaration
from mlenv.registry.declared import malformed, raise_all
from mlenv.registry.resolution import DEFAULT
from mlenv.runtime.interfaces import GLOO, named_for_gloo

_RANKS_PER_ROOT = 128  # torch's default
_LONGEST_SHOWN = 80
_MOST_LISTED = 4  # of settings, and of values for each


def shared_settings(backends: Collection[str], world_size: int) -> str:
    """Return this rank's settings, as `disagreement()` reads them."""
    raise_all(malformed(is_before_roll_call=True).values())
    declared = [each for each in current().data.declared.values() if each.same_on_all_ranks]
    settings = [_declared(declaration) for declaration in declared]
    for variable, effect in _effects_on_torch(backends, world_size).items():
        name = f"The number of interfaces in {GLOO}" if variable == GLOO else variable
        if text := os.environ.get(variable):
            source = current().origin_of(variable)
            settings.append(Setting.of(name, str(effect), censored(text), source))
        else:
            settings.append(Setting.of(name, str(effect), "unset", ""))
    return encode(settings)


def _declared(declaration: AnyDeclaration) -> Setting:
    name = declaration.name
    if value := current().setting(declaration.field):
        shown = censored(value.text)
        return Setting.of(name, _canonical(value.get(), value), shown, value.origin)
    if isinstance(declaration.default, EllipsisType):
        return Setting.of(name, "", "unset", "")
    shown = mask(declaration.conversion.format(declaration.default))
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


def _effects_on_torch(backends: Collection[str], world_size: int) -> dict[str, object]:
    """Return the effect of each variable on which ranks must agree, or else hang or crash.

    Effects are compared, and not texts, so that `1` equals `true`, and unset equals the default.
    """
    environ = os.environ
    effects: dict[str, object] = {
        "TORCH_DISTRIBUTED_DEBUG": dist.get_debug_level() == dist.DebugLevel.DETAIL,
        "TORCH_DIST_INIT_BARRIER": environ.get("TORCH_DIST_INIT_BARRIER") == "1",
    }
    if "torchcomms" in sys.modules:
        effects["TORCH_DISTRIBUTED_USE_TORCHCOMMS"] = _is_on("TORCH_DISTRIBUTED_USE_TORCHCOMMS")
    if "gloo" in backends:
        usual_transport = "TCP" if sys.platform == "linux" else "UV"
        numbering = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"
        effects[GLOO] = gloo_interface_count()  # the names may differ between hosts
        effects["GLOO_DEVICE_TRANSPORT"] = environ.get("GLOO_DEVICE_TRANSPORT") or usual_transport
        effects["TORCH_GLOO_LAZY_INIT"] = gloo_connects_lazily()
        effects[numbering] = environ.get(numbering) in ("1", "True")
    if "nccl" in backends:
        if torch.__version__ >= "2.15.dev0":
            effects["TORCH_DIST_USE_NCCL2"] = environ.get("TORCH_DIST_USE_NCCL2") != "0"
        effects["TORCH_NCCL_BCAST_UNIQUEID"] = _is_on("TORCH_NCCL_BCAST_UNIQUEID", "1")
        effects["TORCH_NCCL_RANKS_PER_ROOT"] = _nccl_root_count(world_size)
    return effects


def _nccl_root_count(world_size: int) -> int:
    text = os.environ.get("TORCH_NCCL_RANKS_PER_ROOT", "")
    given = int(text) if is_digits(text) else 0
    return math.ceil(world_size / (given or _RANKS_PER_ROOT))


def gloo_interface_count() -> int:
    return len(named_for_gloo(os.environ)) or 1


def gloo_connects_lazily() -> bool:
    return _is_on("TORCH_GLOO_LAZY_INIT") and torch.__version__ >= "2.8"


class Setting(NamedTuple):
    """One rank's value of a setting, as it travels to the master."""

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
    """Say which settings differ among the ranks that have them; None if none does."""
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
    """Say which ranks have what. A value is listed once for each of its spellings and sources."""
    # One of each value comes first, so that a list that is cut still shows a difference.
    firsts: dict[str, Setting] = {}
    for setting in variants:
        firsts.setdefault(setting.digest, setting)
    others = [setting for setting in variants if setting is not firsts[setting.digest]]

    parts = []
    for setting in (*firsts.values(), *others):
        source = f" (from {setting.source})" if setting.source else ""
        parts.append(f"{setting.shown}{source} on {name_ranks(variants[setting])}")
    return listed(parts, "; ", 2 * _MOST_LISTED)
