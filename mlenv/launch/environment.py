"""The variables that a rank starts with."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlenv.core.fields import JOB, STANDARD_VARIABLES
from mlenv.core.values import Environment
from mlenv.launchers import detect
from mlenv.registry import inheritance
from mlenv.registry.state import state

# Each would send the new ranks to the meeting place of the process that starts them.
_MISLEADING = ("INIT_METHOD", "MLENV_LAUNCHER", "MLENV_EXPORTED", "TORCHELASTIC_")
_MPI = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_")


@dataclass(frozen=True)
class Layout:
    sizes: Sequence[int]  # of ranks, by node
    node_rank: int
    master_addr: str
    master_port: int
    run_id: str
    interface: str | None = None  # for gloo

    @property
    def ranks(self) -> range:
        first = sum(self.sizes[: self.node_rank])
        return range(first, first + self.sizes[self.node_rank])


def new_run_id(prefix: str = "mlenv") -> str:
    return f"{prefix}-{os.urandom(6).hex()}"


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop what a launcher said about this process, but not what it said about the job."""
    identity: set[str] = set()
    for launcher in state.data.launchers:
        identity |= {*launcher.markers, *launcher.table.values()}
        identity -= {launcher.table.get(field) for field in JOB}
    return {n: text for n, text in environ.items() if n not in identity and not n.startswith(_MPI)}


def rank_environ(
    base: Mapping[str, str], layout: Layout, local_rank: int, extra: Mapping[str, str]
) -> dict[str, str]:
    """Set all that torchrun sets, since other libraries tell it by these."""
    shared = {name: text for name, text in base.items() if not name.startswith(_MISLEADING)}
    own = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), layout.ranks[local_rank]),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), sum(layout.sizes)),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), layout.node_rank),
        **dict.fromkeys(("TORCHELASTIC_RUN_ID", "MLENV_RUN_ID"), layout.run_id),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(layout.ranks),
        "GROUP_WORLD_SIZE": len(layout.sizes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": layout.master_addr,
        "MASTER_PORT": layout.master_port,
    }
    if layout.interface:
        own["GLOO_SOCKET_IFNAME"] = layout.interface
    environ = shared | {name: str(value) for name, value in own.items()} | dict(extra)
    return environ | {inheritance.VARIABLE: _note(Environment(environ))}


def _note(environ: Environment) -> str:
    """Tell the rank's children that mlenv has set the standard variables."""
    values = {name: text for name, text in environ.texts.items() if name in STANDARD_VARIABLES}
    found = detect(state.data.launchers, environ)
    return inheritance.encode([inheritance.new_note("launch", environ, found, values, {})])
