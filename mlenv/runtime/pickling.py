"""An object as bytes for another rank. Its tensors are set aside, and saved by torch."""

from __future__ import annotations

import copy
import io
import pickle
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from mlenv.runtime import torch
from mlenv.runtime.dtensors import Named, is_dtensor
from mlenv.runtime.session import get_device
from mlenv.runtime.transport import Peers

_UNPICKLABLE = b"!"  # in place of an object, so that the other ranks do not wait for it


def _tensor_at(index: int) -> None:
    """Only a name in the pickle, for which `unpack()` puts in the list of tensors."""


class Parcel:
    """A pickled object. Nothing here raises, since the other ranks would then wait."""

    def __init__(self, obj: object) -> None:
        tensors: list[torch.Tensor] = []

        class SettingAside(pickle.Pickler):
            def reducer_override(self, item: object) -> tuple[Callable[[int], None], tuple[int]]:
                if not isinstance(item, torch.Tensor):
                    return NotImplemented  # type: ignore[no-any-return]
                tensors.append(item)
                return _tensor_at, (len(tensors) - 1,)

        self._tensors, self._rest = tensors, io.BytesIO()
        self._error: Exception | None = None
        self.dtensors: list[Named] = []
        try:
            SettingAside(self._rest).dump(obj)
            if found := [tensor for tensor in tensors if is_dtensor(tensor)]:
                names = _names_in(obj)
                self.dtensors = [Named(names.get(id(each), "obj"), each) for each in found]
        except Exception as error:
            self._error = error

    def to_bytes(self, full_values: Mapping[int, torch.Tensor]) -> bytes:
        saved = io.BytesIO()
        try:
            if self._error:
                raise self._error
            if tensors := [full_values.get(id(each), each) for each in self._tensors]:
                torch.save(_without_unused_storage(tensors), saved)
        except Exception as error:
            return _UNPICKLABLE + repr(error).encode(errors="replace")
        return pickle.dumps((self._rest.getvalue(), saved.getvalue()))


def _names_in(obj: object) -> dict[int, str]:
    """Return by `id()` the way to each part of `obj`: by key, index and attribute."""
    names: dict[int, str] = {}
    waiting = deque([("obj", obj)])
    for_ids = []  # a mapping may make its items anew, and an id is unique only while one lives
    while waiting:
        name, item = waiting.popleft()
        if id(item) in names:
            continue
        names[id(item)] = name
        for_ids.append(item)
        if isinstance(item, Mapping):
            waiting += ((f"{name}[{key!r}]", part) for key, part in item.items())
        elif isinstance(item, list | tuple | deque):
            waiting += ((f"{name}[{index}]", part) for index, part in enumerate(item))
        elif isinstance(attributes := getattr(item, "__dict__", None), dict):
            waiting += ((f"{name}.{key}", part) for key, part in attributes.items())
    return names


def _without_unused_storage(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Torch saves all of a view's storage. Copy the views of one that they do not fill."""

    def has_plain_storage(tensor: torch.Tensor) -> bool:
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
        return tensor.layout == torch.strided and not (is_wrapper or is_special)

    plain, used = list(filter(has_plain_storage, tensors)), Counter[int]()
    for tensor in plain:
        used[tensor.untyped_storage().data_ptr()] += tensor.nbytes
    copies = {}
    for tensor in plain:
        storage = tensor.untyped_storage()
        if used[storage.data_ptr()] < storage.nbytes():
            copies[id(tensor)] = small = copy.copy(tensor)  # with its class and attributes
            small.data = tensor.detach().clone()
    return [copies.get(id(tensor), tensor) for tensor in tensors]


def check_pickled(by_rank: Mapping[int, bytes], peers: Peers) -> None:
    for rank, data in by_rank.items():
        if data.startswith(_UNPICKLABLE):
            raise peers.error(
                f"rank {rank}'s object cannot be pickled: {data[1:].decode()}. "
                "Pass plain data or tensors"
            )


def unpack(data: bytes) -> object:
    def to_own_device(storage: torch.UntypedStorage, location: str) -> object:
        if location == "cpu" or (own := get_device()).type != location.partition(":")[0]:
            return storage
        return storage.to(device=own)

    rest, saved = pickle.loads(data)
    tensors = saved and torch.load(io.BytesIO(saved), to_own_device, weights_only=False)  # type: ignore[arg-type]

    class PuttingBack(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            found = super().find_class(module, name)
            return tensors.__getitem__ if found is _tensor_at else found

    return PuttingBack(io.BytesIO(rest)).load()
