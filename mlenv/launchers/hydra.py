"""Hydra: the mpiexec of MPICH and of Intel MPI."""

from __future__ import annotations

from mlenv.fields import (
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_PORT,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    Launcher,
    Source,
    derive_port,
)
from mlenv.values import Environment, Value, Values


class Hydra(Launcher):
    name = "hydra"
    markers = ("PMI_RANK", "PMI_ID")
    table = {
        RANK: "PMI_RANK",
        LOCAL_RANK: "MPI_LOCALRANKID",
        WORLD_SIZE: "PMI_SIZE",
        LOCAL_WORLD_SIZE: "MPI_LOCALNRANKS",
    }
    also_reads = ("PMI_FD", "PMI_PORT")
    prefixes = ("PMI_",)
    master_option = "-genv MASTER_ADDR <first host> -genv MASTER_PORT 29500"

    def detect(self, environ: Environment) -> Source | None:
        values = environ.read_table(self.table)
        if LOCAL_RANK in values:
            values = Values(environ.read(RANK, "PMI_ID"), *values)  # -pmi-port, which gives no size
        elif environ.text("SLURM_PROCID"):
            return None  # `srun --mpi=pmi2` sets PMI_RANK too
        if RANK not in values:
            return None
        channel = environ.text("PMI_FD") or environ.text("PMI_PORT")
        return Source(
            values,
            self,
            why=f"{values[RANK].variable} is set",
            defines_world=True,
            derived=Values(_port_on_one_host(environ)),
            process_id=f"{values[RANK].text} {environ.text('PMI_SIZE')} {channel}",
            may_be_echo=LOCAL_RANK not in values,  # Flux and others speak PMI too
            protocol="pmi",
        )


def _port_on_one_host(environ: Environment) -> Value[int] | None:
    """Hydra names no job. The id of its proxy process tells two jobs on one host apart."""
    size = environ.text("PMI_SIZE")
    if not size or size != environ.text("MPI_LOCALNRANKS"):
        return None

    def port(size: str) -> int:
        return derive_port(f"hydra {size}", environ.peer_pid(environ.text("PMI_FD") or "") or 0)

    return Value(MASTER_PORT, "PMI_SIZE", size, "derived from Hydra's job", port)
