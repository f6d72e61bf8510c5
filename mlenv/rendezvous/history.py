"""What a process's roll calls leave to its next one, for a program that calls `init()` again."""

from __future__ import annotations

import atexit
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

    from mlenv.job.links import Links

Address = tuple[str, int]  # an endpoint's host and port


@dataclass
class History:
    visited: set[Address] = field(default_factory=set)  # where this process has been admitted
    server: Store | None = None  # keeps serving the ranks that await the next `init()`
    # Those of the last session that ended well, and where it met. See `membership.py`.
    links: Links | None = None
    address_of_links: Address | None = None

    @staticmethod
    def of_this_process() -> History:
        return _by_process.setdefault(os.getpid(), History())

    def links_at(self, address: Address) -> Links | None:
        """Return the links of the last roll call if it was there, and its master still lives."""
        if self.links and self.address_of_links == address and self.links.is_master_alive():
            return self.links
        return None

    def close_links(self) -> None:
        if self.links:
            self.links.close()
        self.links = None


# A forked child keeps its parent's, untouched: the destructor of that store would wait for ever.
_by_process: dict[int, History] = {}


@atexit.register
def _close_links_at_exit() -> None:
    History.of_this_process().close_links()
