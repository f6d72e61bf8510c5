"""What each launcher says about this process: an environment in, a `Source` out.

Start with `detect()` below. `base.py` has `Launcher` and `Source`, and each other file a family.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlenv.core.fields import LOCAL_RANK, RANK, WORLD, WORLD_SIZE, Field
from mlenv.core.values import Environment
from mlenv.detection import clouds, frameworks, mpi, slurm, torchrun
from mlenv.detection.base import Launcher, NodeLauncher, Source

_SETTING_STANDARD_VARIABLES = (
    torchrun.MlenvRun(),
    torchrun.Torchrun(),
    frameworks.DeepSpeed(),
    frameworks.Lightning(),
    torchrun.Plain(),
)
_MPI_AND_SCHEDULERS = (
    frameworks.Submitit(),
    mpi.Jsrun(),
    mpi.OpenMPI(),
    mpi.Mvapich(),
    mpi.Hydra(),
    mpi.Flux(),
    mpi.Pals(),
    slurm.Slurm(),
    mpi.Pbs(),
    mpi.Lsf(),
)
_PLATFORMS = (
    clouds.Kubeflow(),
    clouds.SkyPilot(),
    clouds.Kubernetes(),
    clouds.SageMaker(),
    clouds.Vertex(),
    clouds.AwsBatch(),
    clouds.AzureML(),
)


def in_order(registered: Sequence[Launcher] = ()) -> tuple[Launcher, ...]:
    """Return all launchers, innermost first: each can be started by those after it."""
    of_nodes = [launcher for launcher in registered if isinstance(launcher, NodeLauncher)]
    of_ranks = [launcher for launcher in registered if launcher not in of_nodes]
    return (*_SETTING_STANDARD_VARIABLES, *of_ranks, *_MPI_AND_SCHEDULERS, *of_nodes, *_PLATFORMS)


def detect(
    launchers: Sequence[Launcher], environ: Environment, *, plain_wins: bool = False
) -> list[Source]:
    """Return what the launchers that are present say, innermost first.

    Some platforms set RANK and WORLD_SIZE themselves. Those variables then count as the platform's,
    and not as the sign of another launcher inside it, unless `plain_wins`.
    """
    found = _sources_of(launchers, environ)
    if plain_wins:
        return found
    explained = {variable for source in found for variable in source.explains}
    return [_without(explained, each) if each.launcher.is_plain else each for each in found]


def _sources_of(launchers: Sequence[Launcher], environ: Environment) -> list[Source]:
    found = []
    for launcher in launchers:
        is_marked = any(map(environ.text, environ.texts.keys() & launcher.markers))
        source = launcher.detect(environ) if is_marked or launcher.is_plain else None
        if source is not None:
            found.append(source)
    return [
        source
        for position, source in enumerate(found)
        if not any(_only_repeats(source, outer) for outer in found[position + 1 :])
    ]


def _without(variables: set[str], plain: Source) -> Source:
    values = plain.values.where(lambda value: value.variable not in variables)
    return plain._replace(values=values, defines_world=values.has(*WORLD))


def _only_repeats(source: Source, outer: Source) -> bool:
    """Tell whether the variables behind `source` are really `outer`'s, as PMI_RANK is Flux's."""
    if not source.has_shared_variables or not outer.defines_world or outer.launcher.is_plain:
        return False

    def both_give(field: Field[int]) -> bool:
        return field in source.values and field in outer.values

    def is_same(field: Field[int]) -> bool:
        return source.values[field].text == outer.values[field].text

    if both_give(LOCAL_RANK) and not is_same(LOCAL_RANK):
        return False
    if both_give(WORLD_SIZE):
        return is_same(WORLD_SIZE)
    return both_give(RANK) and is_same(RANK)
