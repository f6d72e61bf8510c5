"""Azure Machine Learning: the standard variables, or MPI's with a master of its own."""

from __future__ import annotations

from mlenv.fields import (
    JOB_ID,
    LOCAL_RANK,
    MASTER_ADDR,
    MASTER_PORT,
    NODE_RANK,
    RANK,
    WORLD_SIZE,
)
from mlenv.launchers.base import (
    Launcher,
    Source,
    port_from,
)
from mlenv.launchers.formats import listed_host
from mlenv.values import Environment, Values


class AzureML(Launcher):
    name = "azureml"
    markers = ("AZUREML_RUN_ID", "AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE")
    table = {
        RANK: "RANK",
        LOCAL_RANK: "LOCAL_RANK",
        WORLD_SIZE: "WORLD_SIZE",
        NODE_RANK: "NODE_RANK",
        MASTER_ADDR: "MASTER_ADDR",
        MASTER_PORT: "MASTER_PORT",
        JOB_ID: "AZUREML_RUN_ID",
    }
    prefixes = ("AZ_BATCH",)

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        # The port in this variable is Azure Batch's own.
        master = environ.derive(
            MASTER_ADDR, "AZ_BATCH_MASTER_NODE", lambda text: listed_host(text.partition(":")[0])
        ) or environ.derive(MASTER_ADDR, "AZ_BATCHAI_MPI_MASTER_NODE", listed_host)
        derived = Values(master, port_from(values.get(JOB_ID)))
        if not values.has(RANK, WORLD_SIZE, NODE_RANK, JOB_ID):
            return Source(values.only([JOB_ID]), self, derived=derived)
        return Source(
            values,
            self,
            why="AZUREML_RUN_ID is set",
            defines_world=True,
            derived=derived,
            explains=("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        )
