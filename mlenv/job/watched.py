"""What the watch is told of its rank, beyond the rank's place in the group."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mlenv.core.fields import is_digits
from mlenv.detection.torchrun import STARTED
from mlenv.job.status import Job
from mlenv.runtime import torch
from mlenv.runtime.options import TORCHS_TIMEOUT

if TYPE_CHECKING:
    from torch import device as Device

_GPU_KINDS = ("cuda", "xpu")


def _jobs_start() -> float:
    """Return the Unix time at which the first attempt began, if the launcher says; else now."""
    try:
        started = float(os.environ.get(STARTED, ""))
    except ValueError:
        return time.time()
    return started if 0 < started <= time.time() else time.time()


def _attempt() -> int | None:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(restarts) + 1 if is_digits(restarts) else None


@dataclass(frozen=True)
class Watched:
    thread: threading.Thread  # the one whose waits count
    job_id: str
    local_rank: int
    is_sampled: bool = True
    device: Device | None = None  # None where the program chooses it by itself
    timeout: float = TORCHS_TIMEOUT  # of collectives
    started: float = field(default_factory=_jobs_start)
    attempt: int | None = field(default_factory=_attempt)

    def job(self) -> Job:
        return Job(self.job_id, time.time() - self.started, self.attempt)

    def device_in_use(self) -> Device:
        """Return the rank's device, or one of the same kind. This never starts a GPU's driver."""
        if self.device is not None:
            return self.device
        for kind in _GPU_KINDS:
            if getattr(torch, kind).is_initialized():
                return torch.device(kind)
        return torch.device("cpu")
