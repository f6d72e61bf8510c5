"""What each launcher says about this process: an environment in, a `Source` out."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import LOCAL_RANK, RANK, WORLD, WORLD_SIZE
from mlenv.core.values import Environment
from mlenv.launchers.base import Launcher, NodeLauncher, Source
from mlenv.launchers.clouds import (
    AwsBatch,
    AzureML,
    Kubeflow,
    Kubernetes,
    SageMaker,
    SkyPilot,
    Vertex,
)
from mlenv.launchers.frameworks import DeepSpeed, Lightning, Submitit
from mlenv.launchers.mpi import Flux, Hydra, Jsrun, Lsf, Mvapich, OpenMPI, Pals, Pbs
from mlenv.launchers.slurm import Slurm
from mlenv.launchers.torchrun import MlenvRun, Plain, Torchrun

_STANDARD_VARIABLES = (MlenvRun(), Torchrun(), DeepSpeed(), Lightning(), Plain())
_MPI = (Submitit(), Jsrun(), OpenMPI(), Mvapich(), Hydra(), Flux(), Pals())
_SCHEDULERS = (Slurm(), Pbs(), Lsf())
_PLATFORMS = (Kubeflow(), SkyPilot(), Kubernetes(), SageMaker(), Vertex(), AwsBatch(), AzureML())


def in_order(registered: Sequence[Launcher] = ()) -> tuple[Launcher, ...]:
    """Return all launchers, innermost first: each can be started by those after it."""
    of_nodes = [launcher for launcher in registered if isinstance(launcher, NodeLauncher)]
    of_ranks = [launcher for launcher in registered if launcher not in of_nodes]
    return (*_STANDARD_VARIABLES, *of_ranks, *_MPI, *_SCHEDULERS, *of_nodes, *_PLATFORMS)


def detect(
    launchers: Sequence[Launcher], environ: Environment, *, plain_wins: bool = False
) -> list[Source]:
    """Return what the launchers that are present say, innermost first."""
    present = [each for each in launchers if each.is_plain or any(map(environ.text, each.markers))]
    found = [source for launcher in present if (source := launcher.detect(environ))]
    found = [
        source for index, source in enumerate(found) if not _echoes(source, found[index + 1 :])
    ]
    explained = {variable for source in found for variable in source.explains}

    def unexplained(plain: Source) -> Source:
        values = plain.values.where(lambda value: value.variable not in explained)
        return plain._replace(values=values, defines_world=values.has(*WORLD))

    return [unexplained(s) if s.launcher.is_plain and not plain_wins else s for s in found]


def _echoes(source: Source, outer: Sequence[Source]) -> bool:
    """Tell whether a source that rests on common variables only repeats an outer launcher."""
    for other in outer if source.may_be_echo else ():
        same = {
            value.field: value.text == other.values[value.field].text
            for value in source.values
            if value.field in other.values
        }
        agrees = same.get(WORLD_SIZE, same.get(RANK, False)) and same.get(LOCAL_RANK, True)
        if agrees and other.defines_world and not other.launcher.is_plain:
            return True
    return False
