"""A small row from every rank, as JSON: torch's object collectives would unpickle it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_ROW_BYTES = 1024


def gather_rows(row: Sequence[object], device: torch.device) -> list[list[Any]]:
    data = json.dumps(row).ljust(_ROW_BYTES).encode()
    mine = torch.tensor(list(data), dtype=torch.uint8, device=device)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return [json.loads(bytes(other.tolist())) for other in everyones]
