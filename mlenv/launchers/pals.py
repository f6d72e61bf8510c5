"""Cray PALS: the mpiexec and aprun of PBS sites."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    RankLauncher,
    Source,
    derive_port,
)
from mlenv.launchers.formats import first_hosts_in_file
from mlenv.values import Environment

if TYPE_CHECKING:
    from mlenv.launchers.fake_rank import FakeRank


class Pals(RankLauncher):
    name = "pals"
    markers = ("PALS_RANKID",)
    # Without PMI_SIZE the user gives the size: the node file lists the job's slots, not its ranks.
    table = {
        RANK: "PALS_RANKID",
        LOCAL_RANK: "PALS_LOCAL_RANKID",
        WORLD_SIZE: "PMI_SIZE",
        LOCAL_WORLD_SIZE: "PALS_LOCAL_SIZE",
        NODE_RANK: "PALS_NODEID",
        JOB_ID: "PBS_JOBID",
    }
    also_reads = ("PALS_APID", "PBS_NODEFILE")
    prefixes = ("PALS_",)
    master_option = "--env MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        source = self.source(
            values,
            environ.derive(MASTER_ADDR, "PBS_NODEFILE", lambda path: first_hosts_in_file(path)[0]),
            environ.derive(MASTER_PORT, "PALS_APID", derive_port),
        )
        return source._replace(
            process_id=f"{source.process_id} {environ.text('PALS_APID')}",
            may_be_echo=JOB_ID not in values,  # on Cray machines srun and Flux set PALS_* too
        )

    def fake(self, rank: FakeRank) -> Mapping[str, object]:
        return {"PBS_NODEFILE": rank.host_file(), "PALS_APID": f"app-{rank.job_id}"}
