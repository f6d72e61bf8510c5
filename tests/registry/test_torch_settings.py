"""Keys of `.env` that torch reads only once."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mlenv import ConfigError, env
from mlenv.registry import too_late

pytestmark = pytest.mark.filterwarnings("error")
each_export = pytest.mark.parametrize("export", [env.init, env.load_dotenv])


@pytest.fixture(autouse=True)
def as_at_start(monkeypatch):
    monkeypatch.setattr(too_late, "_in_time", {})
    yield
    dist.set_debug_level(dist.DebugLevel.OFF)


@pytest.fixture
def two_gpus_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    del os.environ["CUDA_VISIBLE_DEVICES"]


@each_export
@pytest.mark.parametrize(
    "line",
    [
        *("TORCH_LOGS=dynamo", "TORCH_CPP_LOG_LEVEL=0", "TORCH_SHOW_CPP_STACKTRACES=1"),
        *("OMP_NUM_THREADS=1000", "CUDA_VISIBLE_DEVICES=1"),
    ],
)
def test_a_key_that_comes_too_late_is_refused_with_the_fix(export, line, two_gpus_in_use):
    Path(".env").write_text(f"NCCL_FIRST=1\n{line}")
    before = dict(os.environ)
    with pytest.raises(ConfigError, match=r"\(from .env:2\) comes too late.*load_dotenv\(\)"):
        export()
    assert dict(os.environ) == before and not dist.is_initialized()


@each_export
def test_a_key_that_takes_effect_or_has_it_anyway_is_exported(export):
    keys = {
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
        "TORCH_HOME": "here",
        "NCCL_DEBUG": "WARN",
        "TORCH_CPP_LOG_LEVEL": "warning",
        "TORCH_SHOW_CPP_STACKTRACES": "0",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    Path(".env").write_text("\n".join(map("=".join, keys.items())))
    export()
    assert keys.items() <= os.environ.items()
    assert dist.get_debug_level() == dist.DebugLevel.DETAIL


def test_the_gpus_that_are_in_use_may_be_named(two_gpus_in_use):
    Path(".env").write_text("CUDA_VISIBLE_DEVICES=0,1")
    env.load_dotenv()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_only_a_key_that_repeats_the_environment_may_override_it():
    os.environ["TORCH_SHOW_CPP_STACKTRACES"] = "1"
    Path(".env").write_text("TORCH_SHOW_CPP_STACKTRACES=1")
    env.load_dotenv(override=True)
    Path(".env").write_text("TORCH_SHOW_CPP_STACKTRACES=0")
    with pytest.raises(ConfigError, match="too late"):
        env.load_dotenv(override=True)


def test_a_bad_debug_level_is_refused():
    Path(".env").write_text("NCCL_FIRST=1\nTORCH_DISTRIBUTED_DEBUG=LOUD")
    with pytest.raises(ConfigError, match=r"\(from .env:2\) is no level. Use OFF, INFO or DETAIL"):
        env.init()
    assert "NCCL_FIRST" not in os.environ


def test_before_the_import_all_take_effect_and_a_second_init_knows_that(processes):
    Path(".env").write_text("TORCH_DISTRIBUTED_DEBUG=INFO\nTORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1")
    source = """
        from mlenv import env
        for _ in range(2):
            env.init()
            env.shutdown()
        import torch
        print(torch.distributed.get_debug_level().name, torch.backends.cuda.matmul.allow_tf32)
    """
    output = processes.python(source).succeeds()
    assert output.endswith("INFO True\n") and "mlenv:" not in output
