"""MVAPICH2's mpirun_rsh."""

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
    markers = ("MV2_COMM_WORLD_RANK",)
    table = {
        RANK: "MV2_COMM_WORLD_RANK",
        LOCAL_RANK: "MV2_COMM_WORLD_LOCAL_RANK",
        WORLD_SIZE: "MV2_COMM_WORLD_SIZE",
        LOCAL_WORLD_SIZE: "MV2_COMM_WORLD_LOCAL_SIZE",
        JOB_ID: "MPIRUN_ID",
    }
    also_reads = ("PMI_FD",)
    prefixes = ("MV2_COMM_WORLD_", "MPIRUN_")
    master_option = "MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        source = self.source(environ.read_table(self.table))
        # mpirun_rsh's own PMI_PORT speaks a dialect.
        return source._replace(protocol="pmi") if environ.text("PMI_FD") else source
