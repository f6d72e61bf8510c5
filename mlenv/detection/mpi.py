"""MPI launchers, and the schedulers other than Slurm that they run under."""

from __future__ import annotations

import contextlib
import os
import struct
from typing import Any

from mlenv.core import fields
from mlenv.core.fields import parse_host
from mlenv.core.values import Environment, Value, Values
from mlenv.detection import base, hostlist
from mlenv.detection.base import Allocator, Launcher, RankLauncher, Source


def _top_hosts(path: str) -> list[str]:
    """Return the first two hosts of a file with one on each line."""
    fix = "Make it readable on every node, or name the master in MASTER_ADDR"
    if not os.path.isfile(path):  # opening a pipe would block
        raise ValueError(f"names no file. {fix}")
    try:
        with open(path, errors="replace") as file:
            lines = file.read(4096).splitlines()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}. {fix}") from None
    names = [line.split()[0] for line in lines if line.strip()][:2]
    with contextlib.suppress(ValueError):
        if names:
            return [parse_host(name) for name in names]
    raise ValueError("does not list hosts. Name the master in MASTER_ADDR")


class OpenMPI(RankLauncher):
    """Open MPI's mpirun, versions 4 and 5."""

    name = "openmpi"
    markers = ("OMPI_COMM_WORLD_RANK",)
    # OMPI_COMM_WORLD_NODE_RANK is left out: it numbers the processes of a node, not the nodes.
    table = {
        fields.RANK: "OMPI_COMM_WORLD_RANK",
        fields.LOCAL_RANK: "OMPI_COMM_WORLD_LOCAL_RANK",
        fields.WORLD_SIZE: "OMPI_COMM_WORLD_SIZE",
        fields.LOCAL_WORLD_SIZE: "OMPI_COMM_WORLD_LOCAL_SIZE",
        fields.NUM_NODES: "OMPI_MCA_orte_num_nodes",
        fields.JOB_ID: "PMIX_NAMESPACE",
    }
    also_reads = ("OMPI_MCA_ess_base_jobid", "SLURM_JOB_NODELIST")
    prefixes = ("OMPI_", "PMIX_")
    master_option = "-x MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        job = values.get(fields.JOB_ID) or environ.read(fields.JOB_ID, "OMPI_MCA_ess_base_jobid")
        master = None
        if environ.text("OMPI_COMM_WORLD_LOCAL_SIZE") != environ.text("OMPI_COMM_WORLD_SIZE"):
            # Slurm's step holds only mpirun's remote daemons, so ranks disagree on its hosts.
            master = environ.derive(fields.MASTER_ADDR, "SLURM_JOB_NODELIST", hostlist.first_host)
        namespace = environ.text("PMIX_NAMESPACE") or ""
        return self.source(values, master, base.port_from(job))._replace(
            launch_id=f"Open MPI job {namespace}" if namespace else "",
            process_id=f"{namespace} {values[fields.RANK].text}",
            protocol="pmix",
        )


class Hydra(Launcher):
    """Hydra: the mpiexec of MPICH and of Intel MPI."""

    name = "hydra"
    markers = ("PMI_RANK", "PMI_ID")
    table = {
        fields.RANK: "PMI_RANK",
        fields.LOCAL_RANK: "MPI_LOCALRANKID",
        fields.WORLD_SIZE: "PMI_SIZE",
        fields.LOCAL_WORLD_SIZE: "MPI_LOCALNRANKS",
    }
    also_reads = ("PMI_FD", "PMI_PORT")
    prefixes = ("PMI_",)
    master_option = "-genv MASTER_ADDR <first host> -genv MASTER_PORT 29500"

    def detect(self, environ: Environment) -> Source | None:
        values = environ.read_table(self.table)
        if fields.LOCAL_RANK in values:
            # With -pmi-port the rank is in PMI_ID, and there is no size.
            values = Values(environ.read(fields.RANK, "PMI_ID"), *values)
        elif environ.text("SLURM_PROCID"):
            return None  # `srun --mpi=pmi2` sets PMI_RANK too
        if fields.RANK not in values:
            return None
        channel = environ.text("PMI_FD") or environ.text("PMI_PORT")
        return Source(
            values,
            self,
            why=f"{values[fields.RANK].variable} is set",
            defines_world=True,
            derived=Values(_port_on_one_host(environ)),
            process_id=f"{values[fields.RANK].text} {environ.text('PMI_SIZE')} {channel}",
            has_shared_variables=fields.LOCAL_RANK not in values,  # Flux and others speak PMI too
            protocol="pmi",
        )


def _port_on_one_host(environ: Environment) -> Value[int] | None:
    """Derive a port from the id of Hydra's proxy process, since Hydra names no job."""
    size = environ.text("PMI_SIZE")
    if not size or size != environ.text("MPI_LOCALNRANKS"):
        return None

    def port(size: str) -> int:
        proxy = environ.peer_pid(environ.text("PMI_FD") or "")
        return base.derive_port(f"hydra {size}", proxy or 0)

    return Value(fields.MASTER_PORT, "PMI_SIZE", size, None, port, derived_from="Hydra's job")


class Mvapich(RankLauncher):
    """MVAPICH's mpirun_rsh. From version 3, its variables begin with MVP_ in place of MV2_."""

    name = "mvapich"
    markers = ("MV2_COMM_WORLD_RANK", "MVP_COMM_WORLD_RANK")
    table = {
        fields.RANK: "MV2_COMM_WORLD_RANK",
        fields.LOCAL_RANK: "MV2_COMM_WORLD_LOCAL_RANK",
        fields.WORLD_SIZE: "MV2_COMM_WORLD_SIZE",
        fields.LOCAL_WORLD_SIZE: "MV2_COMM_WORLD_LOCAL_SIZE",
        fields.JOB_ID: "MPIRUN_ID",
    }
    _newer_table = {field: name.replace("MV2_", "MVP_") for field, name in table.items()}
    also_reads = (*_newer_table.values(), "PMI_FD", "MPI_LOCALRANKID")
    prefixes = ("MV2_COMM_WORLD_", "MVP_COMM_WORLD_", "MPIRUN_")
    master_option = "MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source | None:
        is_newer = not environ.text(self.table[fields.RANK])
        if is_newer and environ.text("MPI_LOCALRANKID"):
            return None  # its mpiexec is Hydra
        source = self.source(environ.read_table(self._newer_table if is_newer else self.table))
        # mpirun_rsh's own PMI_PORT speaks a dialect.
        return source._replace(protocol="pmi") if environ.text("PMI_FD") else source


# The start of the launch's apinfo file, as pals.h declares it: version and size, then entry size,
# offset and count for each of the tables of profiles, commands, ranks and nodes.
_HEADER = "iN" + "NNi" * 4
_RANK = "iii"  # local rank, command and node
_NODE = "i64s"  # id and host name


class Pals(RankLauncher):
    """Cray PALS: the mpiexec and aprun of PBS sites."""

    name = "pals"
    markers = ("PALS_RANKID",)
    # Without PMI_SIZE the user gives the size: the node file lists the job's slots, not its ranks.
    table = {
        fields.RANK: "PALS_RANKID",
        fields.LOCAL_RANK: "PALS_LOCAL_RANKID",
        fields.WORLD_SIZE: "PMI_SIZE",
        fields.LOCAL_WORLD_SIZE: "PALS_LOCAL_SIZE",
        fields.NODE_RANK: "PALS_NODEID",
        fields.JOB_ID: "PBS_JOBID",
    }
    also_reads = ("PALS_APID", "PALS_APINFO", "PBS_NODEFILE", "WORLD_SIZE")
    prefixes = ("PALS_",)
    master_option = "--env MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        port = environ.derive(fields.MASTER_PORT, "PALS_APID", base.derive_port)
        source = self.source(values, _pals_master(environ), port)
        return source._replace(
            process_id=f"{source.process_id} {environ.text('PALS_APID')}",
            has_shared_variables=fields.JOB_ID not in values,  # srun and Flux set PALS_* too
        )


def _pals_master(environ: Environment) -> Value[str] | None:
    size = environ.text("PMI_SIZE") or environ.text("WORLD_SIZE")
    if size and size == environ.text("PALS_LOCAL_SIZE"):
        return None  # on one node, whichever it is
    if os.path.isfile(environ.text("PALS_APINFO") or ""):
        return environ.derive(fields.MASTER_ADDR, "PALS_APINFO", _host_of_rank_0)
    # Only a guess: this lists the job's hosts, of which a launch may use any.
    return environ.derive(fields.MASTER_ADDR, "PBS_NODEFILE", lambda path: _top_hosts(path)[0])


def _host_of_rank_0(path: str) -> str:
    """Read rank 0's host from the apinfo file of a PALS launch."""

    def read(layout: str, offset: int) -> tuple[Any, ...]:
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    try:
        with open(path, "rb") as file:
            *_, ranks_offset, _, node_size, nodes_offset, _ = read(_HEADER, 0)
            _, _, node = read(_RANK, ranks_offset)
            _, name = read(_NODE, nodes_offset + node * node_size)
        return base.listed_host(name.partition(b"\0")[0].decode())
    except (OSError, OverflowError, ValueError, struct.error):
        raise ValueError("does not tell rank 0's host. Name the master in MASTER_ADDR") from None


class Jsrun(RankLauncher):
    """IBM's jsrun, in an LSF job."""

    name = "jsrun"
    markers = ("JSM_NAMESPACE_RANK",)
    table = {
        fields.RANK: "JSM_NAMESPACE_RANK",
        fields.LOCAL_RANK: "JSM_NAMESPACE_LOCAL_RANK",
        fields.WORLD_SIZE: "JSM_NAMESPACE_SIZE",
        fields.LOCAL_WORLD_SIZE: "JSM_NAMESPACE_LOCAL_SIZE",
        fields.JOB_ID: "LSB_JOBID",
    }
    also_reads = ("LSB_DJOB_RANKFILE",)
    prefixes = ("JSM_",)

    def detect(self, environ: Environment) -> Source:
        master = None
        if environ.text("JSM_NAMESPACE_LOCAL_SIZE") != environ.text("JSM_NAMESPACE_SIZE"):
            # The first line is the launch node, which runs no rank.
            master = environ.derive(
                fields.MASTER_ADDR, "LSB_DJOB_RANKFILE", lambda path: _top_hosts(path)[-1]
            )
        return self.source(environ.read_table(self.table), master)


class Flux(RankLauncher):
    """The tasks of `flux run`."""

    name = "flux"
    markers = ("FLUX_TASK_RANK",)
    table = {
        fields.RANK: "FLUX_TASK_RANK",
        fields.LOCAL_RANK: "FLUX_TASK_LOCAL_ID",
        fields.WORLD_SIZE: "FLUX_JOB_SIZE",
        fields.NUM_NODES: "FLUX_JOB_NNODES",
        fields.JOB_ID: "FLUX_JOB_ID",
    }
    prefixes = ("FLUX_JOB_", "FLUX_TASK_")
    master_option = "--env=MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        return self.source(environ.read_table(self.table))._replace(protocol="pmi")


class Pbs(Allocator):
    """A PBS job."""

    name = "pbs"
    markers = ("PBS_JOBID",)
    table = {fields.JOB_ID: "PBS_JOBID"}
    prefixes = ("PBS_",)


class Lsf(Allocator):
    """An LSF job."""

    name = "lsf"
    markers = ("LSB_JOBID",)
    table = {fields.JOB_ID: "LSB_JOBID"}
    prefixes = ("LSB_",)
