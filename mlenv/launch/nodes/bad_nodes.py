"""Which nodes have been at fault twice in a row, and are used only if the job cannot do without."""

from __future__ import annotations

from mlenv.launch.nodes.attempt_state import AttemptState
from mlenv.launch.nodes.events import NodeProfile


class BadNodes:
    """Part of the job's state.

    A node goes by its host's name, so that it is known again if its `mlenv run` has died and is
    started anew. Only where several share a host does each go by its id.
    """

    def __init__(self) -> None:
        self._last_at_fault: set[str] = set()  # in the last attempt; at most one
        self._bad: set[str] = set()

    def note_attempt(self, attempt: AttemptState, at_fault: NodeProfile | None) -> None:
        """Judge the members of an attempt that has ended. Other nodes keep their mark."""
        suspects = self._last_at_fault | self._bad
        for member in attempt.members.values():
            self.forgive(member)
        self._last_at_fault = set()
        if at_fault is None:
            return
        hosts = [member.host for member in attempt.members.values()]
        name = at_fault.host if hosts.count(at_fault.host) == 1 else at_fault.id
        self._last_at_fault.add(name)
        if _names(at_fault) & suspects:
            self._bad.add(name)

    def forgive(self, node: NodeProfile) -> None:
        self._bad -= _names(node)

    def is_bad(self, node: NodeProfile) -> bool:
        return bool(_names(node) & self._bad)

    def is_avoided(self, node: NodeProfile) -> bool:
        """The store's node is never avoided, since the job would end with it all the same."""
        return self.is_bad(node) and not node.serves_store


def _names(node: NodeProfile) -> set[str]:
    return {node.host, node.id}
