"""Start-ups that must succeed, with the launchers that need no cluster."""

import socket
from pathlib import Path

import pytest
from support import (
    PROBE,
    PYTHON,
    ROOT,
    TESTS,
    TRAIN,
    WARM_PYTHON,
    WARM_RUN,
    assert_trained,
    reports,
    script,
)

from mlenv import env

PROGRAMS = Path(__file__).with_name("programs")

ROUNDS = TESTS / "programs" / "rounds.py"
TORCHRUN = (WARM_PYTHON, Path(PYTHON).with_name("torchrun"), "--standalone", "--nproc-per-node=2")


@pytest.mark.parametrize(
    ("command", "ranks", "launcher"),
    [
        ((PYTHON, TRAIN), 1, "none"),
        (("mlenv", "run", "-n", 2, TRAIN), 2, "mlenv"),
        ((*TORCHRUN, "--no-python", WARM_PYTHON, TRAIN), 2, "torchrun"),
        ((PYTHON, ROOT / "examples" / "custom_launcher.py"), 2, "env"),
    ],
    ids=["python", "mlenv", "torchrun", "custom"],
)
@pytest.mark.usefixtures("finalising")
def test_the_example_trains(processes, command, ranks, launcher):
    assert_trained(processes.start(*command).succeeds(), ranks, launcher)


@pytest.mark.parametrize(
    "variables",
    [
        {"MASTER_ADDR": "[::1]"},
        {"INIT_METHOD": "tcp://[::1]:{port}", "MASTER_ADDR": "", "MASTER_PORT": ""},
        {"INIT_METHOD": "file://{directory}/store", "MASTER_ADDR": "", "MASTER_PORT": ""},
    ],
    ids=["ipv6", "tcp", "file"],
)
def test_other_endpoints(processes, tmp_path, variables):
    if "::1" in str(variables):
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6 on loopback")
    port = env.get_random_port()
    variables = {n: text.format(port=port, directory=tmp_path) for n, text in variables.items()}
    started = [processes.rank(PROBE, rank, 2, port, **variables) for rank in (0, 1)]
    assert [reports(process.succeeds())[0]["rank"] for process in started] == [0, 1]


def test_fifty_rounds_by_hand(processes):
    port = env.get_random_port()
    for process in [processes.rank(ROUNDS, rank, 2, port) for rank in (0, 1)]:
        assert process.succeeds().endswith("finished 50 rounds\n")


@pytest.mark.parametrize(("roll_call", "port"), [(1, "same"), (0, "new")])
def test_another_round_while_the_master_is_still_in_the_last(processes, roll_call, port):
    for process in processes.ranks(PROGRAMS / "slow_master.py", 3, port, MLENV_ROLL_CALL=roll_call):
        assert process.succeeds().endswith("sums [3, 3, 3]\n")


def test_fifty_rounds_under_torchrun(processes):
    assert (
        processes.start(*TORCHRUN, "--no-python", WARM_PYTHON, ROUNDS)
        .succeeds()
        .count("finished 50 rounds")
        == 2
    )


def test_a_script_may_move_the_port_away_from_torchruns_store(processes):
    port = env.get_random_port()
    program = script(f"""
        import os, runpy
        os.environ["MASTER_PORT"] = "{port}"
        runpy.run_path({str(PROBE)!r})
    """)
    found = reports(processes.start(*TORCHRUN, program).succeeds())
    assert [report["master_port"] for report in found] == [port, port]


@pytest.mark.usefixtures("finalising")
def test_a_model_that_goes_right_after_its_group_does_not_hang(processes):
    """Its destructor used to free gloo with the GIL held, in about half of all runs."""
    program = PROGRAMS / "short_lived_models.py"
    port = env.get_random_port()
    assert [p.wait(90) for p in [processes.rank(program, r, 3, port) for r in range(3)]] == [0] * 3


@pytest.mark.parametrize(("failing", "roll_call"), [(0, 1), (1, 1), (1, 0)])
def test_init_ends_when_the_launcher_says_that_a_peer_has_failed(processes, failing, roll_call):
    """The shutdown timeout outlasts this test's deadline."""
    command = (*WARM_RUN.split(), "-n2", "--shutdown-timeout=600", PROGRAMS / "stopping_early.py")
    job = processes.start(*command, variables={"FAILING": failing, "MLENV_ROLL_CALL": roll_call})
    assert job.wait(60) == 3, job.output
    assert "RendezvousError: The launcher is ending the ranks" in job.output


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("variables", "address"), [({}, "127.0.0.1"), ({"MASTER_ADDR": "node01"}, "node01")]
)
def test_a_step_on_one_node_opens_its_store_on_loopback_only(cluster, variables, address):
    program = script("""
        import socket
        from mlenv import env

        with env.init() as ctx, socket.socket() as outsider:
            is_open = outsider.connect_ex((socket.gethostname(), ctx.master_port)) == 0
            env.print_master(env.get_master_addr(), is_open)
            env.barrier()
    """)
    job = cluster("login", "srun", "-Q", "-N1", "-n2", WARM_PYTHON, program, variables=variables)
    assert f"{address} {bool(variables)}\n" in job.succeeds()
