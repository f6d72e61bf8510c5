"""The process that serves the ranks' store for one attempt."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlenv.core.threads import start_thread
from mlenv.launch.processes import preloading, system


@dataclass(frozen=True)
class StoreServer:
    """It serves until its stdin is closed. If it fails, it writes the reason to its stdout."""

    host: str  # at which it reaches itself
    port: int
    listener: int  # -1 where a socket cannot be handed down
    shares_import: bool  # the zygote imports torch for it, and so for later attempts too

    @property
    def descriptors(self) -> tuple[int]:
        return (self.listener,)

    def with_descriptors(self, descriptors: Sequence[int]) -> StoreServer:
        return replace(self, listener=descriptors[0])

    def run(self) -> None:
        system.hold_signals(True)  # the ranks need it while they stop
        start_thread("store", _exit_with_caller, "the store stays open")
        preloading.load_for_store()
        try:
            from mlenv.rendezvous import hosting

            descriptor = self.listener if self.listener >= 0 else None
            _server = hosting.serve(self.host, self.port, descriptor)  # serves while it is held
            threading.Event().wait()
        except Exception as error:
            os.write(1, repr(error).encode(errors="replace"))
            os._exit(1)


def _exit_with_caller() -> None:
    os.read(0, 1)
    os._exit(0)
