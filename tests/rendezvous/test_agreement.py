"""What must be the same on every rank."""

import re
from pathlib import Path

import pytest
import torch
from support import PROBE, free_port

from mlenv.rendezvous.settings import Setting, disagreement, encode

PROGRAMS = Path(__file__).with_name("programs")

DECLARING = PROGRAMS / "declaring.py"


@pytest.fixture
def start(processes):
    def start_ranks(program, *each):
        port, size = free_port(), len(each)
        return [processes.rank(program, r, size, port, **own) for r, own in enumerate(each)]

    return start_ranks


def test_a_difference_is_raised_on_every_rank_with_values_ranks_and_sources(start):
    Path("other").write_text("\nLR=0.2")
    for process in start(DECLARING, {}, {"LR": "0.1"}, {}, {"MLENV_DOTENV": "other"}):
        message = process.fails().rpartition("RendezvousError: ")[2]
        assert message.startswith(
            "LR differs: 1.0 (from the default) on ranks 0, 2; 0.1 (from the environment) on rank "
            "1; 0.2 (from other:2) on rank 3."
        )


def test_parsed_values_are_compared_and_only_those_asked_for(start):
    first = {"LR": "1e0", "TAGS": "a b c d e", "OWN": 1, "TOKEN": "x"}
    second = {"TAGS": "e d c b a", "TORCH_DISTRIBUTED_DEBUG": "INFO", "GLOO_SOCKET_IFNAME": "lo"}
    assert all("met" in process.succeeds() for process in start(DECLARING, first, second))


def test_one_ranks_bad_value_is_told_to_the_others(start):
    for process in start(DECLARING, {}, {"LR": "fast"}):
        assert "LR=fast (from the environment) is not a number" in process.fails()


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"),
        ("GLOO_SOCKET_IFNAME", "lo,lo"),
        ("TORCH_GLOO_LAZY_INIT", "1"),
        ("TORCH_DIST_INIT_BARRIER", "1"),
        ("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", "1"),
        ("GLOO_DEVICE_TRANSPORT", "TCP_TLS"),
    ],
)
def test_a_setting_of_torchs_that_would_break_the_job(start, variable, text):
    if variable == "TORCH_GLOO_LAZY_INIT" and torch.__version__ < "2.8":
        pytest.skip("this torch ignores it")
    for process in start(PROBE, {}, {variable: text}):
        expected = f"{variable} differs: unset on rank 0; {text} (from the environment) on rank 1"
        assert expected in process.fails()


def test_the_report_of_a_large_job_is_short():
    texts = {r: encode([Setting.of("SEED", str(r), "x" * 500, "here")]) for r in range(10_000)}
    assert len(message := disagreement(texts)) < 1200 and "9992 more" in message
    assert disagreement({0: texts[0], 1: "", 2: "[1]"}) is None


def test_the_debug_log_tells_each_step_and_no_value(start):
    same = {"MLENV_DEBUG": 1, "LR": "0.4242", "TOKEN": "hunter2"}
    master, other = (process.succeeds() for process in start(DECLARING, same, same))
    steps = ["goes to the roll call", "has checked in", "is admitted", "makes a gloo group"]
    steps += ["first all-reduce", "shuts down in good order", "has shut down"]
    assert re.search(".*".join(steps), other, re.DOTALL), other
    assert "roll call: every rank is ready" in master
    assert not re.search(r"0\.4242|hunter2", master + other)
