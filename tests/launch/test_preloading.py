"""What is imported before the fork."""

import re
from pathlib import Path

from support import ROOT, script

TOO_LATE = {
    "OMP_NUM_THREADS": 2,
    "TORCHINDUCTOR_MAX_AUTOTUNE": 1,
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": 1,
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "TORCH_SHOW_CPP_STACKTRACES": 1,
}


def test_a_variable_that_the_script_sets_takes_effect_or_is_named_once(run):
    settings = TOO_LATE | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "CUDA_VISIBLE_DEVICES": -1}
    words = [f"{name}={value}" for name, value in settings.items()]
    output = run("sets_variables.py", arguments=words).succeeds()
    assert sorted(re.findall(r"mlenv: (\w+) was read by torch", output)) == list(TOO_LATE)
    assert output.count("True DETAIL\n") == 2


def test_the_compiler_waits_for_a_variable_in_dotenv(run):
    Path(".env").write_text("TORCH_COMPILE_DISABLE=1")
    assert run("sets_variables.py").succeeds() == "False OFF\n" * 2


def test_a_training_step_ends_cleanly_and_an_early_read_is_named_once(run):
    script("import os\nprint(file=open('imports', 'a'))\nRANK = os.getenv('RANK')", "heavy.py")
    program = script("import heavy\n" + (ROOT / "benchmarks/speed/train_step.py").read_text())
    # Python 3.12 and later would warn if we forked a process that has threads.
    variables = {"PYTHONWARNINGS": "always:This process"}
    (line,) = run(program, "--preload", "heavy", variables=variables).succeeds().splitlines()
    assert line.startswith("mlenv: RANK was read by heavy") and Path("imports").read_text() == "\n"


def test_a_module_that_cannot_be_preloaded_starts_no_rank(run):
    output = run(script("print(1)"), "-n1", "--preload=absent").fails()
    assert output.startswith("mlenv run: --preload absent failed: ModuleNotFoundError")
    assert output.count("\n") == 1


def test_ranks_are_not_forked_once_an_import_has_started_cuda(run):
    script("import torch\ntorch.cuda.is_initialized = lambda: True", "eager.py")
    output = run(script("import sys; print('torch' in sys.modules)"), "-n1", "--preload=eager")
    assert "False\n" in output.succeeds() and "each rank is a fresh interpreter" in output.output
