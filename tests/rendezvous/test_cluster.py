"""Real Slurm, Open MPI and Hydra, on the test cluster, with no variable set by the user."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import (
    CLUSTER,
    PROBE,
    PYTHON,
    TRAIN,
    WARM_PYTHON,
    WARM_RUN,
    assert_layout,
    assert_trained,
    eventually,
    reports,
    restart_requeued,
    script,
)

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.cluster

PYTHON_TRAIN = shlex.join([WARM_PYTHON, str(TRAIN)])
PYTHON_PROBE = shlex.join([WARM_PYTHON, str(PROBE)])
DOCTOR = f"{WARM_PYTHON} {Path(PYTHON).with_name('mlenv')} doctor"
OPENMPI = "mpirun.openmpi --oversubscribe --bind-to none"
TORCHRUN = f"{WARM_PYTHON} {Path(PYTHON).with_name('torchrun')} --nnodes=2 --rdzv-backend=c10d"
TORCHRUN += " --rdzv-endpoint=node01:29400 --rdzv-id=test"


@pytest.fixture
def shell(cluster):
    return lambda line, host="login", **options: cluster(host, "sh", "-c", line, **options)


@pytest.fixture
def batch(cluster):
    """Runs a batch script to its end, and returns its output."""

    def run(options, body):
        job = cluster(
            "login", "sbatch", "-o", "out", *options.split(), f"--wrap={body}; echo END $?"
        )
        job.succeeds()
        output = Path("out")
        eventually(lambda: output.exists() and "END " in output.read_text(), 180)
        assert "END 0" in output.read_text(), output.read_text()
        return output.read_text()

    return run


@pytest.mark.parametrize(
    ("command", "ranks", "launcher"),
    [
        ("srun -N2 --ntasks-per-node=2", 4, "slurm"),
        ("srun -N2 -n3 -m cyclic", 3, "slurm"),
        (f"{OPENMPI} -n 2", 2, "openmpi"),
        ("mpiexec.mpich -n 2", 2, "hydra"),
    ],
    ids=["srun-even", "srun-uneven", "openmpi", "hydra"],
)
def test_the_example_trains(shell, command, ranks, launcher):
    assert_trained(shell(f"{command} {PYTHON_TRAIN}").succeeds(), ranks, launcher)


def test_a_step_on_some_of_the_jobs_nodes(batch):
    assert_trained(batch("-N3", f"srun -N2 -n2 -w node02,node03 {PYTHON_TRAIN}"), 2, "slurm")


def test_two_steps_at_once(batch):
    step = f"srun --exact -N2 -n2 -o step%s {PYTHON_TRAIN}"
    batch("-N2 --ntasks-per-node=2", f"{step} & {step} && wait $!")
    for number in (0, 1):
        assert_trained(Path(f"step{number}").read_text(), 2, "slurm")


def test_srun_torchrun(shell):
    job = shell(f"srun -w node01,node02 {TORCHRUN} --nproc-per-node=2 --no-python {PYTHON_TRAIN}")
    assert_trained(job.succeeds(), 4, "torchrun")


def test_a_batch_script_that_forgot_srun_runs_alone_and_warns_once(batch):
    output = batch("-n4", PYTHON_TRAIN)
    assert_trained(output, 1, "none")
    assert output.count("Put `srun` in front") == 1


@pytest.mark.parametrize(
    ("command", "hosts"),
    [
        ("SLURM_HOSTFILE=hosts srun -n3 -m arbitrary {0}", "313"),
        ("srun -w node03 -n2 {0} : -w node01 -n1 {0}", "331"),
        (OPENMPI + " --host node03:2,node02:1 {0}", "332"),
        ("mpiexec.mpich -hosts node03:2,node02:1 -n 3 {0}", "332"),
        ("mpiexec.mpich -pmi-port -hosts node03,node02 -n 2 {0}", "32"),
    ],
    ids=["arbitrary", "heterogeneous", "openmpi", "hydra", "hydra-pmi-port"],
)
def test_rank_0_is_not_on_the_first_node_or_the_launching_host(shell, command, hosts):
    Path("hosts").write_text("node03\nnode01\nnode03\n")
    assert_layout(shell(command.format(PYTHON_PROBE)).succeeds(), hosts)


@pytest.mark.parametrize(
    ("command", "hosts"),
    [(f"{OPENMPI} --host node02,node03", "23"), ("mpiexec.mpich", "123")],
    ids=["openmpi", "hydra"],
)
def test_mpi_inside_sbatch(batch, command, hosts):
    assert_layout(batch("-N3 --ntasks-per-node=1", f"{command} {PYTHON_PROBE}"), hosts)


def test_two_hydra_jobs_on_one_host_get_different_ports(shell):
    program = script("import mlenv, sys; sys.stdout.write(f'{mlenv.get_master_port()}\\n')")
    jobs = [shell(f"mpiexec.mpich -n 2 {PYTHON} {program}") for _ in range(2)]
    first, second = (set(job.succeeds().split()) for job in jobs)
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize(
    ("command", "library"),
    [
        (f"{OPENMPI} --host node02,node03", "libmpi.so.40"),
        ("mpiexec.mpich -hosts node02,node03", "libmpich.so.12"),
    ],
    ids=["openmpi", "hydra"],
)
def test_the_users_own_mpi_init_still_works(shell, command, library):
    program = PROGRAMS / "own_mpi.py"
    assert (
        shell(f"{command} -n 2 {WARM_PYTHON} {program} {library}").succeeds().count("MPI size 2")
        == 2
    )


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (
            f"{OPENMPI} --host node02,node03 sh -c 'unset $(env | grep -o ^PMIX_SERVER_URI[0-9]*);",
            "-x MASTER_ADDR=",
        ),
        ("mpiexec.mpich -hosts node02,node03 -n 2 sh -c 'PMI_FD=999", "-genv MASTER_ADDR"),
    ],
    ids=["openmpi", "hydra"],
)
def test_a_launcher_that_cannot_be_asked_fails_with_the_line_to_add(shell, command, line):
    assert line in shell(f"{command} {DOCTOR}'").fails()


@pytest.mark.parametrize(
    ("named", "used"), [({}, "eth0"), ({"GLOO_SOCKET_IFNAME": "eth0,eth0"}, "eth0,eth0")]
)
def test_the_stock_hosts_file(shell, named, used):
    subprocess.run([CLUSTER, "up", "--loopback-hostname"], check=True, timeout=90)
    output = shell(f"srun -w node01,node02 {PYTHON_PROBE}", variables=named).succeeds()
    assert [report["interface"] for report in assert_layout(output, "12")] == [used] * 2


def test_ranks_started_by_hand_learn_their_nodes(cluster):
    endpoint = {"WORLD_SIZE": 3, "MASTER_ADDR": "node02", "MASTER_PORT": 20000}
    started = [
        cluster(f"node0{host}", WARM_PYTHON, PROBE, variables=endpoint | {"RANK": rank})
        for rank, host in enumerate("212")
    ]
    assert_layout("".join(process.succeeds() for process in started), "212")


def test_ten_torchrun_restarts_on_two_nodes(shell):
    program = PROGRAMS / "restarted.py"
    options = "--max-restarts=10 --rdzv-conf=last_call_timeout=1"
    agents = [
        shell(f"{TORCHRUN} {options} --no-python {WARM_PYTHON} {program}", host)
        for host in ("node01", "node02")
    ]
    output = "".join(agent.succeeds(300) for agent in agents)
    assert len(list(Path().glob("joined-*"))) == 11
    assert "RendezvousError" not in output


def test_a_requeued_job(cluster, shell):
    again = '[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    body = shlex.quote(f"srun {PYTHON_PROBE}; {again}")
    job = shell(f"sbatch --parsable --requeue --open-mode=append -o out -N2 --wrap {body}")
    restart_requeued(cluster, job.succeeds().strip())

    def both_runs():
        found = reports(Path("out").read_text()) if Path("out").exists() else []
        return len(found) == 4 and found

    assert sorted(report["restart_count"] for report in eventually(both_runs, 120)) == [0, 0, 1, 1]


def test_rank_exported_in_the_batch_script(batch):
    output = batch("-w node01,node02", f"export RANK=$SLURM_PROCID; ! srun {PYTHON_PROBE}")
    messages = [line for line in output.splitlines() if "RendezvousError: " in line]
    assert len(messages) == 2
    for part in ("Rank 0 is claimed twice", "node01 (pid", "node02 (pid", "RANK=0 (from the env"):
        assert all(part in message for message in messages)


def test_absent_ranks_are_named_with_their_hosts(shell):
    task = f"[ $SLURM_PROCID != 0 ] || exec {PYTHON_PROBE}"
    job = shell(f"MLENV_RENDEZVOUS_TIMEOUT=1 srun -N3 -n3 sh -c {shlex.quote(task)}")
    assert "Missing: ranks 1-2 on node02, node03" in job.fails()


def test_a_step_on_another_steps_port_leaves_its_roll_call_unharmed(shell):
    late = f"until [ $SLURM_PROCID = 0 -o -e go ]; do sleep 0.1; done; exec {PYTHON_PROBE}"
    srun = "MASTER_PORT=20001 srun -w node01,node02"
    first = shell(f"{srun} sh -c {shlex.quote(late)}")
    eventually(lambda: shell("ss -Htln sport 20001", "node01").succeeds())
    assert shell(f"{srun} {PYTHON_PROBE}").fails().count("held by another job (Slurm step") == 2
    Path("go").touch()
    assert_layout(first.succeeds(), "12")


def test_a_name_that_arrives_late_or_never(cluster):
    """The cluster has no DNS: its hosts look names up in their own hosts files only."""
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "late-pod", "MASTER_PORT": 20002}
    impatient = variables | {"RANK": 1, "MLENV_RENDEZVOUS_TIMEOUT": 3}
    started = [
        cluster("node01", WARM_PYTHON, PROBE, variables=variables | {"RANK": r}) for r in (0, 1)
    ]
    doctor = cluster("node02", WARM_PYTHON, shutil.which("mlenv"), "doctor", variables=impatient)
    assert doctor.wait() == 4
    assert "cannot resolve the name of the master at late-pod:20002" in doctor.output
    cluster("node01", "sh", "-c", "echo 10.77.0.1 late-pod >>/etc/hosts").succeeds()
    assert_layout("".join(process.succeeds() for process in started), "11")


def test_doctor_prints_one_table(shell):
    lines = shell(f"srun -Q -w node01,node02 {DOCTOR}").succeeds().splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [
        ["host", "rank"],
        ["node01", "0"],
        ["node02", "1"],
    ]
    assert [line.split() for line in lines if "all-reduce" in line] == [
        ["all-reduce", "ok", "gloo"]
    ]
    assert "name resolution  ok    node01" in lines
    assert "interface        ok    ranks on 2 hosts have exchanged data" in lines


@pytest.mark.parametrize(
    ("launcher", "hosts"),
    [
        ("srun -w node01,node02 --ntasks-per-node=1", "1112"),
        ("SLURM_HOSTFILE=hosts srun -n2 -m arbitrary", "3111"),
        ("mpiexec.mpich -hosts node03,node01", "3111"),
    ],
    ids=["srun", "arbitrary", "hydra"],
)
def test_mlenv_run_joins_uneven_nodes_with_the_stock_hosts_file(shell, launcher, hosts):
    subprocess.run([CLUSTER, "up", "--loopback-hostname"], check=True, timeout=90)
    Path("hosts").write_text("node03\nnode01\n")
    task = f"[ $(hostname) = node01 ] && n=3 || n=1; exec {WARM_RUN} -n $n {PROBE}"
    assert_layout(shell(f"{launcher} sh -c {shlex.quote(task)}").succeeds(), hosts)
