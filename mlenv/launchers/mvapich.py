"""MVAPICH's mpirun_rsh. From version 3, its variables begin with MVP_ in place of MV2_."""

from __future__ import annotations

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    RankLauncher,
    Source,
)
from mlenv.values import Environment


class Mvapich(RankLauncher):
    name = "mvapich"
    markers = ("MV2_COMM_WORLD_RANK", "MVP_COMM_WORLD_RANK")
    table = {
        RANK: "MV2_COMM_WORLD_RANK",
        LOCAL_RANK: "MV2_COMM_WORLD_LOCAL_RANK",
        WORLD_SIZE: "MV2_COMM_WORLD_SIZE",
        LOCAL_WORLD_SIZE: "MV2_COMM_WORLD_LOCAL_SIZE",
        JOB_ID: "MPIRUN_ID",
    }
    _newer_table = {field: name.replace("MV2_", "MVP_") for field, name in table.items()}
    also_reads = (*_newer_table.values(), "PMI_FD", "MPI_LOCALRANKID")
    prefixes = ("MV2_COMM_WORLD_", "MVP_COMM_WORLD_", "MPIRUN_")
    master_option = "MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source | None:
        is_newer = not environ.text(self.table[RANK])
        if is_newer and environ.text("MPI_LOCALRANKID"):
            return None  # its mpiexec is Hydra
        source = self.source(environ.read_table(self._newer_table if is_newer else self.table))
        # mpirun_rsh's own PMI_PORT speaks a dialect.
        return source._replace(protocol="pmi") if environ.text("PMI_FD") else source
