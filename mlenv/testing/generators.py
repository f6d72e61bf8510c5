"""The global random generators that a fixture can seed for the ranks."""

from __future__ import annotations

import importlib
import random
import sys
from types import ModuleType
from typing import Any

_LARGEST_CHOSEN_SEED = 2**32  # torch's own, from the system's entropy, has 64 bits


class GlobalGenerator:
    """Python's own. Each subclass is for a library that this process may not have imported."""

    module = "random"

    def seeding_functions(self) -> list[tuple[ModuleType, str]]:
        return [(random, "seed"), (random, "setstate")]

    def visible_seed(self) -> object:
        """Return what shows a seeding that nobody has watched, or None."""
        return None

    def get_state(self) -> Any:
        return random.getstate()

    def set_state(self, state: Any) -> None:
        random.setstate(state)


class _NumpysGenerator(GlobalGenerator):
    module = "numpy.random"

    def seeding_functions(self) -> list[tuple[ModuleType, str]]:
        if not sys.modules.get("numpy"):
            return []
        library = importlib.import_module(self.module)  # which numpy leaves until its first use
        return [(library, "seed"), (library, "set_state")]

    def visible_seed(self) -> object:
        """`seed()` drops the seed sequence with which the generator began."""
        try:
            sequence = sys.modules[self.module].get_bit_generator().seed_seq
        except (KeyError, AttributeError):
            return None
        return "seeded" if sequence is None else None

    def get_state(self) -> Any:
        return sys.modules[self.module].get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        importlib.import_module(self.module).set_state(state)


class _TorchsGenerator(GlobalGenerator):
    module = "torch"

    def seeding_functions(self) -> list[tuple[ModuleType, str]]:
        torch = sys.modules.get("torch")
        owners = (torch, torch.random) if torch else ()
        return [(owner, name) for owner in owners for name in ("manual_seed", "set_rng_state")]

    def visible_seed(self) -> object:
        torch = sys.modules.get("torch")
        if torch and torch.initial_seed() < _LARGEST_CHOSEN_SEED:
            return torch.initial_seed()
        return None

    def get_state(self) -> Any:
        torch = sys.modules["torch"]
        return torch.initial_seed(), torch.get_rng_state()

    def set_state(self, state: Any) -> None:
        torch = sys.modules["torch"]
        seed, on_cpu = state
        torch.manual_seed(seed)  # for the GPUs
        torch.set_rng_state(on_cpu)


GENERATORS = (GlobalGenerator(), _NumpysGenerator(), _TorchsGenerator())
