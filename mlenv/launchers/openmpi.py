"""Open MPI's mpirun, versions 4 and 5."""

from __future__ import annotations

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    LOCAL_WORLD_SIZE,
    MASTER_ADDR,
    NUM_NODES,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers import hostlist
from mlenv.launchers.base import (
    Launcher,
    Source,
    port_from,
)
from mlenv.values import Environment, Values


class OpenMPI(Launcher):
    name = "openmpi"
    markers = ("OMPI_COMM_WORLD_RANK",)
    # OMPI_COMM_WORLD_NODE_RANK is left out: it numbers the processes of a node, not the nodes.
    table = {
        RANK: "OMPI_COMM_WORLD_RANK",
        LOCAL_RANK: "OMPI_COMM_WORLD_LOCAL_RANK",
        WORLD_SIZE: "OMPI_COMM_WORLD_SIZE",
        LOCAL_WORLD_SIZE: "OMPI_COMM_WORLD_LOCAL_SIZE",
        NUM_NODES: "OMPI_MCA_orte_num_nodes",
        JOB_ID: "PMIX_NAMESPACE",
    }
    also_reads = ("OMPI_MCA_ess_base_jobid", "SLURM_JOB_NODELIST")
    prefixes = ("OMPI_", "PMIX_")
    master_option = "-x MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        job = values.get(JOB_ID) or environ.read(JOB_ID, "OMPI_MCA_ess_base_jobid")
        master = None
        if environ.text("OMPI_COMM_WORLD_LOCAL_SIZE") != environ.text("OMPI_COMM_WORLD_SIZE"):
            # Slurm's step holds only mpirun's remote daemons, so ranks disagree on its hosts.
            master = environ.derive(MASTER_ADDR, "SLURM_JOB_NODELIST", hostlist.first_host)
        namespace = environ.text("PMIX_NAMESPACE") or ""
        return Source(
            values,
            self,
            why="OMPI_COMM_WORLD_RANK is set",
            defines_world=True,
            derived=Values(master, port_from(job or values.get(WORLD_SIZE))),
            launch_id=namespace and f"Open MPI job {namespace}",
            process_id=f"{namespace} {values[RANK].text}",
            protocol="pmix",
        )
