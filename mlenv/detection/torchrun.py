"""The launchers that set the standard variables: torchrun, mlenv's own, and any other."""

from __future__ import annotations

from mlenv.core import fields
from mlenv.core.values import Environment
from mlenv.detection.base import Launcher, Source

PRIVATE_RUN = "mlenv-spawn"  # how the run id of `spawn()` begins
CALLED_OFF = "MLENV_RUN_CALLED_OFF"  # a path that `mlenv run` gives its ranks
STARTED = "MLENV_RUN_STARTED"  # the Unix time at which the job's first attempt began
NODE_COUNT = "NNODES"  # launch scripts set it for torchrun, beside NODE_RANK


class Torchrun(Launcher):
    """torchrun, and whatever else runs torch's elastic agent."""

    name = "torchrun"
    markers = ("TORCHELASTIC_RUN_ID",)
    table = {
        fields.RANK: "RANK",
        fields.LOCAL_RANK: "LOCAL_RANK",
        fields.WORLD_SIZE: "WORLD_SIZE",
        fields.LOCAL_WORLD_SIZE: "LOCAL_WORLD_SIZE",
        fields.NODE_RANK: "GROUP_RANK",
        fields.NUM_NODES: "GROUP_WORLD_SIZE",
        fields.MASTER_ADDR: "MASTER_ADDR",
        fields.MASTER_PORT: "MASTER_PORT",
        fields.JOB_ID: "TORCHELASTIC_RUN_ID",
        fields.RESTART_COUNT: "TORCHELASTIC_RESTART_COUNT",
    }
    copies = {"RANK": "ROLE_RANK", "WORLD_SIZE": "ROLE_WORLD_SIZE"}
    also_reads = ("TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE", *copies.values())
    prefixes = ("TORCHELASTIC_",)
    sets_every_variable = True
    starts_workers = True
    # Where it does not, with --virtual-local-rank, it gives each rank local rank 0.
    shows_all_the_same_gpus = True

    def detect(self, environ: Environment) -> Source | None:
        return None if _is_mlenvs(environ) else self._read(environ)

    def _read(self, environ: Environment) -> Source | None:
        values = environ.read_table(self.table)
        if not values.has(*fields.WORLD, fields.JOB_ID):
            return None
        run_id = values[fields.JOB_ID].text
        if run_id == "none":  # torchrun's default under a static rendezvous
            values = values.where(lambda value: value.field is not fields.JOB_ID)
        return Source(
            values,
            self,
            why=f"{self.markers[0]} is set",
            defines_world=True,
            process_id=f"{run_id} {environ.text('TORCHELASTIC_ERROR_FILE')}",
            is_private=run_id.startswith(PRIVATE_RUN),
        )

    def has_own_store(self, environ: Environment) -> bool:
        return environ.text("TORCHELASTIC_USE_AGENT_STORE") == "True"


class MlenvRun(Torchrun):
    """`mlenv run` and `spawn()`."""

    name = "mlenv"
    markers = ("MLENV_RUN_ID",)
    clears_settings = True

    def detect(self, environ: Environment) -> Source | None:
        return self._read(environ) if _is_mlenvs(environ) else None


def _is_mlenvs(environ: Environment) -> bool:
    """Tell whether torchrun's variables are mlenv's. A torchrun inside it has a new run id."""
    return environ.text("MLENV_RUN_ID") == environ.text("TORCHELASTIC_RUN_ID")


class Plain(Launcher):
    """The standard variables, set by hand or by a launcher that leaves no mark of its own."""

    name = "env"
    table = {field: field.variable for field in (*fields.STANDARD, fields.NODE_RANK)}
    also_reads = (NODE_COUNT,)
    is_plain = True
    is_unmarked = True

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        defines_world = values.has(*fields.WORLD)
        size_of_one_node = ("1", environ.text("LOCAL_WORLD_SIZE"))
        if not defines_world or values[fields.WORLD_SIZE].text in size_of_one_node:
            values = values.only(fields.STANDARD)  # NODE_RANK is then about some other world
        return Source(
            values,
            self,
            why="RANK and WORLD_SIZE are set",
            defines_world=defines_world,
            other_nodes=_other_nodes(environ),
        )


def _other_nodes(environ: Environment) -> str:
    """Return what shows that a launch script has started this command on other nodes too."""
    nodes = environ.text(NODE_COUNT)
    node = environ.text("NODE_RANK")
    if nodes in (None, "1") or node is None:
        return ""
    return (
        f"{NODE_COUNT}={nodes} and NODE_RANK={node} (from the environment) describe a job of "
        "several nodes"
    )
