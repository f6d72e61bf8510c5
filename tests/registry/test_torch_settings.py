"""Keys of `.env` that torch reads on import."""

import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import PYTHON

from mlenv import ConfigError, env


@pytest.fixture(autouse=True)
def debug_level():
    yield
    dist.set_debug_level(dist.DebugLevel.OFF)


def warnings_of(call, lines):
    Path(".env").write_text(lines)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("call", [env.init, env.load_dotenv])
def test_after_the_import_a_key_takes_effect_or_warns(call):
    lines = "TORCH_DISTRIBUTED_DEBUG=DETAIL\nTORCH_CPP_LOG_LEVEL=INFO\nTORCH_LOGS=dynamo\n"
    lines += "TORCH_NCCL_BLOCKING_WAIT=1\nNCCL_DEBUG=WARN\nTORCH_HOME=here\nTORCH_SEED=1"
    assert [message.partition(" comes too late")[0] for message in warnings_of(call, lines)] == [
        "mlenv: TORCH_CPP_LOG_LEVEL (from .env:2)",
        "mlenv: TORCH_LOGS (from .env:3)",
    ]
    assert dist.get_debug_level() == dist.DebugLevel.DETAIL


def test_a_bad_debug_level_is_refused():
    with pytest.raises(ConfigError, match=r"\(from .env:2\) is no level. Use OFF, INFO or DETAIL"):
        warnings_of(env.init, "FIRST=1\nTORCH_DISTRIBUTED_DEBUG=LOUD")
    assert "FIRST" not in os.environ


def test_hiding_gpus_that_are_in_use_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # as on a machine with GPUs
    del os.environ["CUDA_VISIBLE_DEVICES"]
    with pytest.raises(ConfigError, match=r"CUDA_VISIBLE_DEVICES \(from .env:1\) comes too late"):
        warnings_of(env.init, "CUDA_VISIBLE_DEVICES=6,7")


def test_a_number_of_threads_warns_only_if_torch_has_another():
    assert not warnings_of(env.load_dotenv, f"OMP_NUM_THREADS={torch.get_num_threads()}")
    env.reset()
    (message,) = warnings_of(env.load_dotenv, f"OMP_NUM_THREADS={torch.get_num_threads() + 1}")
    assert "OMP_NUM_THREADS (from .env:1) comes too late" in message


def test_a_key_that_repeats_the_environment_draws_no_warning():
    os.environ["TORCH_CPP_LOG_LEVEL"] = "INFO"
    assert not warnings_of(lambda: env.load_dotenv(override=True), "TORCH_CPP_LOG_LEVEL=INFO")


def test_before_the_import_all_take_effect_and_the_table_has_what_torch_reads(processes):
    Path(".env").write_text("TORCH_DISTRIBUTED_DEBUG=INFO\nTORCH_CPP_LOG_LEVEL=ERROR")
    program = Path(__file__).with_name("programs") / "import_in_init.py"
    output = processes.start(PYTHON, program).succeeds()
    assert output.endswith("INFO True []\n") and "mlenv:" not in output
