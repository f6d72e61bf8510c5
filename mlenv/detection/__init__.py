"""What each launcher says about this process: an environment in, a `Source` out."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import LOCAL_RANK, RANK, WORLD, WORLD_SIZE
from mlenv.core.values import Environment
from mlenv.detection import clouds, frameworks, mpi, slurm, torchrun
from mlenv.detection.base import Launcher, NodeLauncher, Source

_STANDARD_VARIABLES = (
    *(torchrun.MlenvRun(), torchrun.Torchrun()),
    *(frameworks.DeepSpeed(), frameworks.Lightning(), torchrun.Plain()),
)
_MPI = (mpi.Jsrun(), mpi.OpenMPI(), mpi.Mvapich(), mpi.Hydra(), mpi.Flux(), mpi.Pals())
_MPI_AND_SCHEDULERS = (frameworks.Submitit(), *_MPI, slurm.Slurm(), mpi.Pbs(), mpi.Lsf())
_PLATFORMS = (
    *(clouds.Kubeflow(), clouds.SkyPilot(), clouds.Kubernetes(), clouds.SageMaker()),
    *(clouds.Vertex(), clouds.AwsBatch(), clouds.AzureML()),
)


def in_order(registered: Sequence[Launcher] = ()) -> tuple[Launcher, ...]:
    """Return all launchers, innermost first: each can be started by those after it."""
    of_nodes = [launcher for launcher in registered if isinstance(launcher, NodeLauncher)]
    of_ranks = [launcher for launcher in registered if launcher not in of_nodes]
    return (*_STANDARD_VARIABLES, *of_ranks, *_MPI_AND_SCHEDULERS, *of_nodes, *_PLATFORMS)


def detect(
    launchers: Sequence[Launcher], environ: Environment, *, plain_wins: bool = False
) -> list[Source]:
    """Return what the launchers that are present say, innermost first."""
    present = [each for each in launchers if each.is_plain or any(map(environ.text, each.markers))]
    found = [source for launcher in present if (source := launcher.detect(environ))]
    found = [each for n, each in enumerate(found) if not _repeats_outer(each, found[n + 1 :])]
    explained = {variable for source in found for variable in source.explains}

    def unexplained(plain: Source) -> Source:
        values = plain.values.where(lambda value: value.variable not in explained)
        return plain._replace(values=values, defines_world=values.has(*WORLD))

    return [unexplained(s) if s.launcher.is_plain and not plain_wins else s for s in found]


def _repeats_outer(source: Source, outer: Sequence[Source]) -> bool:
    """Tell whether a source that rests on shared variables only repeats an outer launcher."""
    for other in outer if source.has_shared_variables else ():
        same = {
            value.field: value.text == other.values[value.field].text
            for value in source.values
            if value.field in other.values
        }
        agrees = same.get(WORLD_SIZE, same.get(RANK, False)) and same.get(LOCAL_RANK, True)
        if agrees and other.defines_world and not other.launcher.is_plain:
            return True
    return False
