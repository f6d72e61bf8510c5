"""What is imported before the fork."""

from pathlib import Path

import pytest
from support import ROOT, script

from mlenv.launch.plan import should_preload_compiler
from mlenv.launch.work import Script


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, torch.distributed", False),
        ("import torch\ntorch.optim.AdamW", True),
        ("from project import main", True),
        ("import os\nos.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'\nimport project", False),
    ],
)
def test_the_compiler_is_preloaded_for_a_script_that_may_need_it(source, expected):
    assert should_preload_compiler(Script(script(source), False), []) == expected
    assert should_preload_compiler(Script("program", True), ["."]) == expected


def test_the_compiler_waits_for_a_variable_in_dotenv():
    Path(".env").write_text("TORCH_COMPILE_DISABLE=1")
    assert not should_preload_compiler(Script(script("import project"), False), [])


def test_a_training_step_ends_cleanly_and_late_variables_are_named_once(processes):
    script("import os\nprint(file=open('imports', 'a'))\nRANK = os.getenv('RANK')", "heavy.py")
    script("import os\nos.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'", "settings.py")
    start = "import sys; print('torch._dynamo' in sys.modules); import settings, heavy\n"
    program = script(start + (ROOT / "benchmarks/speed/train_step.py").read_text())
    job = processes.start("mlenv", "run", "-n2", "--preload", "heavy", program)
    *results, first, second = sorted(job.succeeds().splitlines())
    assert results == ["True", "True"] and Path("imports").read_text() == "\n"
    assert first.startswith("mlenv: RANK was read by heavy")
    assert second.startswith("mlenv: TORCHINDUCTOR_MAX_AUTOTUNE was read by torch")


def test_a_module_that_cannot_be_preloaded_starts_no_rank(processes):
    output = processes.start("mlenv", "run", "-n1", "--preload=absent", script("print(1)")).fails()
    assert output.startswith("mlenv run: --preload absent failed: ModuleNotFoundError")
    assert output.count("\n") == 1


def test_ranks_are_not_forked_once_an_import_has_started_cuda(processes):
    script("import torch\ntorch.cuda.is_initialized = lambda: True", "eager.py")
    program = script("import sys; print('torch' in sys.modules)")
    output = processes.start("mlenv", "run", "-n1", "--preload=eager", program).succeeds()
    assert "False\n" in output and "each rank is a fresh interpreter" in output
