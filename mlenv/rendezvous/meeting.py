"""What a roll call leaves to the running job: the store, and the roster in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlenv.rendezvous import protocol
from mlenv.rendezvous.endpoint import Endpoint

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class Meeting:
    endpoint: Endpoint
    nonce: str
    host_of_store: str  # in words
    serves_store: bool

    def connect(self, seconds: float) -> Store:
        """Open a connection of one's own: a call that blocks holds up all others on the same."""
        from mlenv.rendezvous import hosting

        hosting.probe(self.endpoint.host, self.endpoint.port).close()
        return hosting.connect(self.endpoint.host, self.endpoint.port, seconds)

    def key(self, name: str) -> str:
        """Return a key that no other round of `init()` has used."""
        return f"{protocol.round_prefix(self.nonce)}/job/{name}"

    def place_of(self, store: Store, rank: int) -> str | None:
        holder = protocol.peek(store, protocol.holder_key(rank), protocol.CheckIn)
        return holder.place if holder else None
