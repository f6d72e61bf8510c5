"""The interface that a launcher fills, and the three kinds that are little more than a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from mlenv.core import fields
from mlenv.core.fields import AnyField, parse_host
from mlenv.core.values import Environment, Value, Values, known
from mlenv.errors import ConfigError

# Above most services; below torch's own 29400 and 29500, Kubernetes' node ports (from 30000)
# and the ephemeral range (from 32768), in which any outgoing connection might hold our port.
_FIRST_PORT = 15000
_PORT_COUNT = 14000
LEAVE_IT = "Leave it as the platform set it"
_GPU_VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def visible_gpus_named(environ: Environment) -> str:
    """Return the variables that hide GPUs, as `NAME=value`."""
    names = [name for name in _GPU_VISIBILITY if environ.text(name)]
    return " ".join(f"{name}={environ.text(name)}" for name in names)


def names_one_gpu(environ: Environment) -> bool:
    """Tell whether a variable leaves this process a single GPU."""
    texts = [environ.text(name) for name in _GPU_VISIBILITY]
    return any(text and "," not in text and text not in ("-1", "NoDevFiles") for text in texts)


class Launcher:
    """All that mlenv knows of one launcher. The base class itself stands for none."""

    name = "none"
    markers: tuple[str, ...] = ()  # `detect` is called if one of these variables is set
    # The variable that it sets for each field. The ranks of `spawn()` lose these, except for `JOB`.
    table: Mapping[AnyField, str] = {}
    also_reads: tuple[str, ...] = ()  # the other variables that `detect` goes by
    prefixes: tuple[str, ...] = ()  # of all its variables, which a fake launcher hides

    is_plain = False  # it is only the standard variables, whoever set them
    is_unmarked = False  # it has no variable of its own, so leftovers can pass for it
    starts_workers = False  # its processes are a node's ranks, and never stand for the nodes
    is_single_node = False  # it starts no process on another node
    # It sets every standard variable, the endpoint too, so `.env` has nothing to add.
    sets_every_variable = False
    copies: Mapping[str, str] = {}  # where it keeps a second copy of a standard variable
    clears_settings = False  # its ranks never inherit MLENV_LAUNCHER
    shows_all_the_same_gpus = False  # it never gives a rank its own list of visible GPUs
    master_option = ""  # the argument with which a user names the master to it

    def detect(self, environ: Environment) -> Source | None:
        """Return what it says about this process; None if it is not there after all."""
        return None

    def gives_own_gpu(self, environ: Environment, local_size: Value[int] | None) -> bool:
        """Tell whether the one GPU that this rank sees is hidden from the node's other ranks."""
        return not self.shows_all_the_same_gpus and bool(visible_gpus_named(environ))

    def gpu_binding(self, environ: Environment, visible: int) -> Literal["own", "some", None]:
        """Tell whether the GPUs that this rank sees are its own, or at least not all the node's."""
        return None

    def serves_store(self, environ: Environment, host: str) -> bool | None:
        """Tell whether this process should listen at `host`; None leaves that to rank 0."""
        return None

    def has_own_store(self, environ: Environment) -> bool:
        """Tell whether the launcher itself listens at the endpoint that it has set."""
        return False

    def tasks_by_host(self, environ: Environment) -> dict[str, int]:
        """Return how many ranks each host should run, if the launcher tells."""
        return {}

    def waiting_hint(self, environ: Environment) -> str:
        """Return a reason why the other ranks may never come."""
        return ""

    def variables(self) -> set[str]:
        """Return every variable that mlenv reads for this launcher."""
        return {*self.markers, *self.table.values(), *self.also_reads}


class Source(NamedTuple):
    """What one launcher, or another layer of precedence, says about this process."""

    values: Values
    launcher: Launcher = Launcher()
    kind: Literal["group", "assigned", "launcher", "dotenv", "derived", "conflict"] = "launcher"
    why: str = ""  # what shows that the launcher is there
    # It started this very rank, so nothing further out may supply rank or world size.
    defines_world: bool = False
    # Endpoint fields that it does not state but that follow from it; `.env` outranks them.
    derived: Values = Values()
    launch_id: str = ""  # the same on all ranks of one launch, and different in the next
    process_id: str = ""  # tells this start of this rank from another by the same launcher

    # Other launchers set the same variables, and win if they describe the same world.
    has_shared_variables: bool = False
    # Standard variables that this launcher set, so that they do not point to another inside it.
    explains: tuple[str, ...] = ()
    protocol: Literal["pmi", "pmix", None] = None  # in which it tells rank 0's host when asked
    is_private: bool = False  # a world inside a program, which the program's `.env` is not about

    advice: str = ""  # what `init()` warns of if the process turns out to be alone
    problem: str = ""  # what `init()` raises if the rank is this source's
    other_nodes: str = ""  # what shows that other nodes run the same command, with no ranks yet
    has_idle_nodes: bool = False  # it is an allocation of several, of which this process uses one
    # It starts one process on each node, and may say how many ranks and GPUs a node should have.
    per_node: bool = False
    promised_ranks: Value[int] | None = None
    gpus: str | None = None

    def where(self, counts: Callable[[Value[Any]], bool]) -> Source:
        """Return this with only the values that `counts` accepts."""
        return self._replace(values=self.values.where(counts))


class RankLauncher(Launcher):
    """A launcher that starts each rank."""

    def detect(self, environ: Environment) -> Source | None:
        return self.source(environ.read_table(self.table))

    def source(self, values: Values, *derived: Value[str] | Value[int] | None) -> Source:
        """Make a source of `values`, which hold a rank. The port is the job's unless `derived`."""
        job = values.get(fields.JOB_ID)
        job_id = None if job is None else job.text
        return Source(
            values,
            self,
            why=f"{values[fields.RANK].variable} is set",
            defines_world=True,
            derived=Values(port_from(job or values.get(fields.WORLD_SIZE)), *derived),
            process_id=f"{job_id} {values[fields.RANK].text}",
        )


class NodeLauncher(Launcher):
    """A launcher that starts one process on each node, which counts as a rank."""

    def detect(self, environ: Environment) -> Source | None:
        return self.source(environ, environ.read_table(self.table))

    def source(
        self,
        environ: Environment,
        values: Values,
        *derived: Value[str] | Value[int] | None,
        promised_ranks: Value[int] | None = None,
        gpus: str | None = None,
    ) -> Source | None:
        """Make a source in which the node's number is the rank, and their count the size."""
        if not values.has(*fields.NODE):
            return None  # a node rank without a count only hints at a job
        node = values[fields.NODE_RANK]
        nodes = values[fields.NUM_NODES]
        alone = f"derived: {self.name} starts one process a node"
        counts_nodes = _standard_variables_count_nodes(environ, node, nodes, promised_ranks)
        return Source(
            Values(
                node.as_field(fields.RANK),
                nodes.as_field(fields.WORLD_SIZE),
                known(fields.LOCAL_RANK, 0, alone),
                known(fields.LOCAL_WORLD_SIZE, 1, alone),
                *values,
            ),
            self,
            why=f"{node.variable} is set",
            defines_world=True,
            derived=Values(port_from(values.get(fields.JOB_ID) or nodes), *derived),
            explains=("RANK", "WORLD_SIZE") if counts_nodes else (),
            per_node=True,
            promised_ranks=promised_ranks,
            gpus=gpus,
        )


def _standard_variables_count_nodes(
    environ: Environment, node: Value[int], nodes: Value[int], promised: Value[int] | None
) -> bool:
    """Tell whether RANK and WORLD_SIZE are the platform's own, and no inner launcher's."""
    if environ.text("LOCAL_RANK"):
        return False
    try:
        number = node.get()
        count = nodes.get()
        ranks_per_node = promised.get() if promised else 1
    except ConfigError:
        return False
    rank_fits = environ.text("RANK") in (None, str(number))
    size_fits = environ.text("WORLD_SIZE") in (None, str(count), str(count * ranks_per_node))
    return rank_fits and size_fits


class Allocator(Launcher):
    """A scheduler that starts no rank. It lends its job id, and a port, to a launcher inside."""

    is_single_node = True

    def detect(self, environ: Environment) -> Source:
        values = environ.read_table(self.table)
        job = values[fields.JOB_ID]
        why = f"{job.variable} is set, but no launcher has started ranks in the job"
        return Source(values, self, why=why, derived=Values(port_from(job)))


def listed_host(text: str) -> str:
    """Parse a host that is only one part of a variable."""
    try:
        return parse_host(text)
    except ValueError:
        raise ValueError(f"lists {text[:80]!r}, which is no host. {LEAVE_IT}") from None


def derive_port(job: str, step: int = 0) -> int:
    """Return a port that all ranks agree on, and that neighbouring steps never share."""
    import zlib

    return _FIRST_PORT + (zlib.crc32(job.encode(errors="replace")) + step) % _PORT_COUNT


def port_from(value: Value[str] | Value[int] | None) -> Value[int] | None:
    """Derive a port from a text that is the same on every rank."""
    if value is None:
        return None
    variable = value.variable
    return Value(fields.MASTER_PORT, variable, value.text, None, derive_port, derived_from=variable)
