"""What each launcher says about this process: an environment in, a `Source` out."""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.fields import LOCAL_RANK, RANK, WORLD, WORLD_SIZE
from mlenv.launchers.awsbatch import AwsBatch
from mlenv.launchers.azureml import AzureML
from mlenv.launchers.base import Launcher, NodeLauncher, Source
from mlenv.launchers.deepspeed import DeepSpeed
from mlenv.launchers.hydra import Hydra
from mlenv.launchers.jsrun import Jsrun
from mlenv.launchers.kubeflow import Kubeflow
from mlenv.launchers.kubernetes import Kubernetes
from mlenv.launchers.lightning import Lightning
from mlenv.launchers.mvapich import Mvapich
from mlenv.launchers.openmpi import OpenMPI
from mlenv.launchers.pals import Pals
from mlenv.launchers.plain import Plain
from mlenv.launchers.sagemaker import SageMaker
from mlenv.launchers.skypilot import SkyPilot
from mlenv.launchers.slurm import Slurm
from mlenv.launchers.tables import Flux, Lsf, Pbs, Submitit
from mlenv.launchers.torchrun import MlenvRun, Torchrun
from mlenv.launchers.vertex import Vertex
from mlenv.values import Environment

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
