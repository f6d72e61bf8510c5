"""The environment variables that `mlenv run` and `spawn()` give their ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mlenv.core.fields import INIT_METHOD, JOB, LAUNCHER, STANDARD_VARIABLES
from mlenv.core.values import Environment
from mlenv.detection import detect
from mlenv.detection.torchrun import CALLED_OFF, Torchrun
from mlenv.launch.processes.layout import Layout
from mlenv.registry import inheritance
from mlenv.registry.exports import with_rank_keys, with_shared_keys
from mlenv.registry.state import state

# These are about the job of the process that starts the new ranks, and would lead them to it.
_MISLEADING = (
    INIT_METHOD.variable,
    LAUNCHER.variable,
    inheritance.VARIABLE,
    CALLED_OFF,
    "MLENV_RUN_STARTED",
)
_MPI = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_")


def shared_environ() -> dict[str, str]:
    """Return the variables that all ranks of `mlenv run` start from, with the keys of `.env`."""
    return with_shared_keys(os.environ)


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop what a launcher said about this process, but not what it said about the job."""
    identity: set[str] = set()
    for launcher in state.data.launchers:
        identity |= {*launcher.markers, *launcher.table.values()}
        identity -= {launcher.table.get(field) for field in JOB}
    return {
        name: text
        for name, text in environ.items()
        if name not in identity and not name.startswith(_MPI)
    }


def rank_environ(
    base: Mapping[str, str], layout: Layout, local_rank: int, extra: Mapping[str, str]
) -> dict[str, str]:
    """Return one rank's variables. It gets all of torchrun's, by which libraries tell torchrun."""
    shared = {
        name: text
        for name, text in base.items()
        if name not in _MISLEADING and not name.startswith(Torchrun.prefixes)
    }
    rank = layout.ranks[local_rank]
    world_size = sum(layout.sizes)
    own = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "GROUP_RANK": layout.node_rank,
        "NODE_RANK": layout.node_rank,
        "TORCHELASTIC_RUN_ID": layout.run_id,
        "MLENV_RUN_ID": layout.run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(layout.ranks),
        "GROUP_WORLD_SIZE": len(layout.sizes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": layout.master_addr,
        "MASTER_PORT": layout.master_port,
    }
    environ = shared | {name: str(value) for name, value in own.items()} | dict(extra)
    environ = with_rank_keys(environ, on_several_nodes=len(layout.sizes) > 1)
    if layout.interface and not environ.get("GLOO_SOCKET_IFNAME"):
        environ["GLOO_SOCKET_IFNAME"] = layout.interface
    return environ | {inheritance.VARIABLE: _note(Environment(environ))}


def _note(environ: Environment) -> str:
    """Tell the rank's children that mlenv has set the standard variables."""
    meant = {name: text for name, text in environ.texts.items() if name in STANDARD_VARIABLES}
    found = detect(state.data.launchers, environ)
    return inheritance.Note(under=inheritance.marks(found), meant=meant).encode()
