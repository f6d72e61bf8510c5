"""The work of a rank of `spawn()`, and of one that only counts devices."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlenv.core.waiting import poll
from mlenv.errors import SpawnError
from mlenv.launch.processes import packing
from mlenv.launch.processes.exit_notes import note_failure
from mlenv.launch.processes.folder import CALL, RESULT, Folder
from mlenv.runtime import torch
from mlenv.runtime.device import visible_gpus
from mlenv.runtime.startup import init


@dataclass(frozen=True)
class Call:
    """The work of a rank of `spawn()`: a function, called between `init()` and its end."""

    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    backend: str | None

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        from mlenv.rendezvous import hosting  # which loads torch

        size = int(os.environ["WORLD_SIZE"])
        store = None
        if index == 0:
            host = os.environ["MASTER_ADDR"]
            port = int(os.environ["MASTER_PORT"])
            store = hosting.serve(host, port, listener if listener >= 0 else None)
        with init(self.backend):
            try:
                _leave_result(folder, index, self._call())
            except BaseException as error:
                note_failure(folder, index, error, is_function=True)
                raise
        if store:  # the others may still need it. If one fails, the supervisor ends this wait.
            poll(lambda: all(folder.has(RESULT, rank) for rank in range(size)), None)

    def _call(self) -> object:
        try:
            return self.function(*self.args, **self.kwargs)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            return None


def _leave_result(folder: Folder, index: int, result: object) -> None:
    try:
        folder.put(RESULT, index, result, packing.dump)
    except OSError as error:
        raise SpawnError(
            f"Cannot store the result in {folder.path}: {error}. Set TMPDIR to a place with room."
        ) from None
    except Exception as error:
        raise SpawnError(
            f"The result, a {type(result).__name__}, cannot be pickled: {error}. "
            "Return plain data or tensors."
        ) from None


def run_stored_call(folder: Folder, index: int, listener: int) -> None:
    """Run the call in the folder. Only a rank unpickles it, which imports the user's modules."""
    call = folder.get(CALL)
    assert isinstance(call, Call)
    call(folder, index, listener)


@dataclass(frozen=True)
class CountDevices:
    """Leaves the number of devices as the result. A process that has counted is unfit to fork."""

    device_type: str | None  # None for the machine's accelerator

    def __call__(self, folder: Folder, index: int, listener: int) -> None:
        folder.put(RESULT, index, self._count())

    def _count(self) -> int | None:
        if self.device_type is None:
            return visible_gpus()
        module: Any = getattr(torch, self.device_type, None)
        if not hasattr(module, "device_count"):
            return None
        return int(module.device_count()) if module.is_available() else 0
