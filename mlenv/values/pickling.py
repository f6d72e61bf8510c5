"""An object as plain data, which can be sent without failing.

Torch's object collectives pickle and unpickle by themselves, but an error there is raised on one
rank while the others wait. They also send a DTensor's local part, and load a tensor onto the
sender's GPU. So an object is pickled here first, with its tensors set aside.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mlenv.registry.getters import get_rank
from mlenv.runtime import torch
from mlenv.values import tensor_data
from mlenv.values.dtensors import Named, is_dtensor
from mlenv.values.transport import Peers


class Payload(NamedTuple):
    """What travels to the other ranks."""

    pickled: bytes = b""
    tensors: tensor_data.SavedTensors | None = None
    error: str = ""  # why there is no object


def _tensor_at(index: int) -> None:
    """Stand for a tensor in a pickle. `_TensorUnpickler` replaces this function."""


# Both classes stay at the top level. A class is part of a reference cycle, so one that is made
# for each call keeps that call's tensors alive until the garbage collector runs.


class _TensorPickler(pickle.Pickler):
    """Appends each tensor to `tensors`, and pickles only its index there."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors = tensors
        self.torch = sys.modules.get("torch")  # a world of one need not import it

    def reducer_override(self, item: object) -> tuple[Callable[[int], None], tuple[int]]:
        is_tensor = self.torch and isinstance(item, self.torch.Tensor)
        # A parameter pickles itself as its class, its attributes and a tensor, which comes here.
        if not is_tensor or issubclass(type(item), torch.nn.Parameter):
            return NotImplemented  # type: ignore[no-any-return]
        self.tensors.append(item)  # type: ignore[arg-type]
        return _tensor_at, (len(self.tensors) - 1,)


class _TensorUnpickler(pickle.Unpickler):
    """Puts `tensors` back where a `_TensorPickler` has left their indices."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _tensor_at else found


class PickledObject:
    """An object whose DTensors have yet to be replaced by their full values.

    Nothing here raises, since the other ranks would then wait.
    """

    def __init__(self, obj: object) -> None:
        self.dtensors: list[Named] = []
        self._file = io.BytesIO()
        self._tensors: list[torch.Tensor] = []
        self._error = ""
        try:
            _TensorPickler(self._file, self._tensors).dump(obj)
            found = [tensor for tensor in self._tensors if is_dtensor(tensor)]
            if found:
                names = _names_in(obj)
                self.dtensors = [Named(names.get(id(each), "obj"), each) for each in found]
        except Exception as error:
            self._error = repr(error)

    def payload(self, full_values: Mapping[int, torch.Tensor]) -> Payload:
        """Return what is sent. `full_values` has a tensor for the `id()` of each DTensor."""
        if self._error:
            return Payload(error=self._error)
        tensors = [full_values.get(id(each), each) for each in self._tensors]
        try:
            return Payload(self._file.getvalue(), tensor_data.save(tensors) if tensors else None)
        except Exception as error:
            return Payload(error=repr(error))


def _names_in(obj: object) -> dict[int, str]:
    """Return by `id()` the way to each part of `obj`: by key, index and attribute."""
    names: dict[int, str] = {}
    waiting = deque([("obj", obj)])
    kept_alive = []  # a mapping may make its items anew, and a freed item's id is used again
    while waiting:
        name, item = waiting.popleft()
        if id(item) in names:
            continue
        names[id(item)] = name
        kept_alive.append(item)
        if isinstance(item, Mapping):
            waiting += ((f"{name}[{key!r}]", part) for key, part in item.items())
        elif isinstance(item, list | tuple | deque):
            waiting += ((f"{name}[{index}]", part) for index, part in enumerate(item))
        elif isinstance(attributes := getattr(item, "__dict__", None), dict):
            waiting += ((f"{name}.{key}", part) for key, part in attributes.items())
    return names


def unpickle_all(
    by_rank: Mapping[int, Payload],
    peers: Peers,
    what: str = "object",
    fix: str = "Pass plain data or tensors",
) -> dict[int, object]:
    """Return new objects for the payloads, which every rank holds. If one rank fails, all raise."""
    for rank, payload in by_rank.items():
        if payload.error:
            raise peers.error(f"rank {rank}'s {what} cannot be pickled: {payload.error}. {fix}")

    objects = {}
    problem = ""
    own_rank = get_rank()
    for rank, payload in by_rank.items():
        try:
            objects[rank] = _unpickle(payload, is_own=rank == own_rank)
        except Exception as error:
            problem = (
                f"rank {rank}'s {what} cannot be unpickled on rank {own_rank}: {error!r}. {fix}"
            )
            break
    peers.raise_if_any(problem)
    return objects


def _unpickle(payload: Payload, *, is_own: bool) -> object:
    tensors = tensor_data.load(payload.tensors, is_own=is_own) if payload.tensors else []
    return _TensorUnpickler(io.BytesIO(payload.pickled), tensors).load()
