"""Tensors as data on the CPU, and back again on the device of the rank that receives them.

An ordinary tensor travels as its storage's bytes and its place in them. `torch.save()` is kept for
the other kinds: it refuses two dtypes in one storage, and in some versions it keeps what it has
saved alive until the garbage collector runs.
"""

from __future__ import annotations

import copy
import io
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from mlenv.runtime import torch
from mlenv.runtime.session import get_device

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


class _StorageKey(NamedTuple):
    device: torch.device
    address: int
    nbytes: int


class _Ordinary(NamedTuple):
    """A dense tensor of torch's own class: a view of a storage."""

    storage: _StorageKey
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    requires_grad: bool


class _Special(NamedTuple):
    """A tensor that is sparse, quantized or the like, of a subclass, or has attributes."""

    saved: bytes
    device: torch.device


class SavedTensors(NamedTuple):
    tensors: list[_Ordinary | _Special]
    storages: dict[_StorageKey, NDArray[numpy.uint8]]


def save(tensors: Sequence[torch.Tensor]) -> SavedTensors:
    """Copy the tensors' data. A storage is copied once, and only if its views here fill it."""
    used = Counter[_StorageKey]()  # bytes
    for tensor in filter(_is_ordinary, tensors):
        used[_storage_key(tensor)] += tensor.nbytes

    saved = SavedTensors([], {})
    sources = []  # an address is unique only while its storage lives
    for tensor in tensors:
        if not _is_ordinary(tensor):
            saved.tensors.append(_save_special(tensor))
            continue
        source = tensor.detach().resolve_conj().resolve_neg()
        key = _storage_key(source)
        if source.nbytes < key.nbytes and used[key] < key.nbytes:
            source = source.clone()  # a small slice travels without the rest of its storage
            key = _storage_key(source)
        sources.append(source)
        if key not in saved.storages:
            saved.storages[key] = _bytes_in_storage(source)
        saved.tensors.append(
            _Ordinary(
                storage=key,
                dtype=source.dtype,
                shape=tuple(source.shape),
                stride=source.stride(),
                offset=int(source.storage_offset()),
                requires_grad=tensor.requires_grad,
            )
        )
    return saved


def _is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether a storage of the tensor's own holds its values, and nothing else is needed."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not is_special


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_bare = type(tensor) is torch.Tensor and not vars(tensor)
    return is_bare and _is_dense(tensor) and tensor.device.type in ("cpu", "cuda")


def _storage_key(tensor: torch.Tensor) -> _StorageKey:
    storage = tensor.untyped_storage()
    return _StorageKey(tensor.device, storage.data_ptr(), storage.nbytes())


def _bytes_in_storage(tensor: torch.Tensor) -> NDArray[numpy.uint8]:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    # A copy on the CPU too: `numpy()` would forbid resizing the user's storage, as FSDP does.
    return whole.to(torch.device("cpu"), copy=True).numpy()


def _save_special(tensor: torch.Tensor) -> _Special:
    if _is_dense(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes():
        values = tensor.detach().clone()
        tensor = copy.copy(tensor)  # with its class and attributes
        tensor.data = values
    file = io.BytesIO()
    torch.save(tensor, file)
    return _Special(file.getvalue(), tensor.device)


def load(saved: SavedTensors, *, is_own: bool) -> list[torch.Tensor]:
    """Return new tensors. `is_own` says that this rank has saved them."""
    storages = {
        key: torch.from_numpy(data).to(_destination(key.device, is_own), copy=True)
        for key, data in saved.storages.items()
    }
    tensors = []
    for each in saved.tensors:
        if isinstance(each, _Ordinary):
            tensors.append(_load_ordinary(each, storages[each.storage]))
        else:
            devices = {str(each.device): str(_destination(each.device, is_own))}
            tensors.append(torch.load(io.BytesIO(each.saved), devices, weights_only=False))
    return tensors


def _destination(origin: torch.device, is_own: bool) -> torch.device:
    """Return where a tensor goes: from another rank's GPU to this rank's, if it has one."""
    if is_own or origin.type in ("cpu", "meta"):
        return origin
    own = get_device()
    return own if own.type == origin.type else torch.device("cpu")


def _load_ordinary(saved: _Ordinary, data: torch.Tensor) -> torch.Tensor:
    whole = torch.empty(0, dtype=saved.dtype, device=data.device).set_(data.untyped_storage())
    # Unlike `set_()`, this refuses a storage that is too short, such as one that was freed.
    view = whole.as_strided(saved.shape, saved.stride, saved.offset)
    return view.detach().requires_grad_(saved.requires_grad)
