"""Each platform's variables, given to real processes on the cluster's hosts."""

import json
import shlex
from pathlib import Path

import pytest
from support import PROBE, WARM_PYTHON, WARM_RUN, assert_layout

from mlenv.testing.fakes import FakeRank, variables_of

pytestmark = pytest.mark.cluster

HOSTS = ["node02", "node01"]
BY_NODE = ["kubeflow", "kubernetes", "sagemaker", "vertex", "skypilot", "awsbatch"]
BY_RANK = ["pals", "jsrun", "azureml", "deepspeed"]


def environs(name, counts):
    ranks = [FakeRank(rank, counts, HOSTS, str(Path.cwd()), 21000) for rank in range(sum(counts))]
    return [(HOSTS[rank.node_rank], variables_of(name, rank)) for rank in ranks]


def test_every_platform_reaches_an_all_reduce(cluster):
    jobs = {name: environs(name, [1, 1]) for name in (*BY_NODE, "lightning")}
    jobs |= {name: environs(name, [2, 2]) for name in BY_RANK}
    jobs["mvapich"] = [(h, e | {"MASTER_ADDR": HOSTS[0]}) for h, e in environs("mvapich", [2, 2])]
    Path("jobs.json").write_text(json.dumps(jobs))
    program = Path(__file__).with_name("programs") / "every_platform.py"
    for process in [cluster(host, WARM_PYTHON, program, PROBE, "jobs.json") for host in HOSTS]:
        process.succeeds()
    for name, ranks in jobs.items():
        output = "".join(path.read_text() for path in Path().glob(f"{name}-*.out"))
        found = assert_layout(output, [host[-1] for host, _ in ranks])
        assert {report["launcher"] for report in found} == {name}


def test_flux_is_asked_for_the_master(cluster):
    """Hydra stands in for Flux's PMI-1 server."""
    task = (
        "export FLUX_TASK_RANK=$PMI_RANK FLUX_TASK_LOCAL_ID=$MPI_LOCALRANKID FLUX_JOB_SIZE=2 "
        "FLUX_JOB_NNODES=2 FLUX_JOB_ID=ƒ2Hz; unset MPI_LOCALRANKID MPI_LOCALNRANKS; "
        f"exec {shlex.join([WARM_PYTHON, str(PROBE)])}"
    )
    job = cluster("login", "mpiexec.mpich", "-hosts", ",".join(HOSTS), "sh", "-c", task)
    assert {report["launcher"] for report in assert_layout(job.succeeds(), "21")} == {"flux"}


@pytest.mark.parametrize("name", ["sagemaker", "awsbatch"])
def test_mlenv_run_fans_out_on_a_platforms_nodes(cluster, name):
    nodes = [
        cluster(host, *WARM_RUN.split(), "-n", count, PROBE, variables=variables)
        for (host, variables), count in zip(environs(name, [1, 1]), (1, 2), strict=True)
    ]
    assert_layout("".join(node.succeeds() for node in nodes), "211")
