"""The launchers that are only a table."""

from __future__ import annotations

from mlenv.fields import JOB_ID, LOCAL_RANK, NODE_RANK, NUM_NODES, RANK, WORLD_SIZE
from mlenv.launchers.base import Allocator, RankLauncher, Source
from mlenv.values import Environment


class Submitit(RankLauncher):
    """Its local executor. On a cluster, submitit starts its tasks through srun."""

    name = "submitit"
    markers = ("SUBMITIT_LOCAL_GLOBALID",)
    table = {
        RANK: "SUBMITIT_LOCAL_GLOBALID",
        LOCAL_RANK: "SUBMITIT_LOCAL_LOCALID",
        WORLD_SIZE: "SUBMITIT_LOCAL_NTASKS",
        NODE_RANK: "SUBMITIT_LOCAL_NODEID",
        NUM_NODES: "SUBMITIT_LOCAL_JOB_NUM_NODES",
        JOB_ID: "SUBMITIT_LOCAL_JOB_ID",
    }
    prefixes = ("SUBMITIT_",)
    is_single_node = True


class Flux(RankLauncher):
    name = "flux"
    markers = ("FLUX_TASK_RANK",)
    table = {
        RANK: "FLUX_TASK_RANK",
        LOCAL_RANK: "FLUX_TASK_LOCAL_ID",
        WORLD_SIZE: "FLUX_JOB_SIZE",
        NUM_NODES: "FLUX_JOB_NNODES",
        JOB_ID: "FLUX_JOB_ID",
    }
    prefixes = ("FLUX_JOB_", "FLUX_TASK_")
    master_option = "--env=MASTER_ADDR=<first host>"

    def detect(self, environ: Environment) -> Source:
        return self.source(environ.read_table(self.table))._replace(protocol="pmi")


class Pbs(Allocator):
    name = "pbs"
    markers = ("PBS_JOBID",)
    table = {JOB_ID: "PBS_JOBID"}
    prefixes = ("PBS_",)


class Lsf(Allocator):
    name = "lsf"
    markers = ("LSB_JOBID",)
    table = {JOB_ID: "LSB_JOBID"}
    prefixes = ("LSB_",)
