import json
import os
import shutil
import subprocess
from pathlib import Path

from support import PYTHON, captured

from mlenv import env


def row(text, field):
    return " ".join(next(line for line in text.splitlines() if line.startswith(field)).split())


def test_explain_gives_values_sources_and_what_they_shadow():
    Path(".env").write_text("SECRET=hunter2\nRANK=0\nMASTER_PORT=1234\n")
    os.environ.update(captured("srun-block", 3))
    env.set_local_rank(0)
    text = env.explain()
    assert text.startswith("launcher: slurm (SLURM_PROCID is set")
    assert row(text, "rank") == "rank 3 SLURM_PROCID 0 (.env:2)"
    assert "test_show.py:" in row(text, "local_rank")
    assert row(text, "local_rank").endswith("1 (SLURM_LOCALID)")
    assert row(text, "master_addr") == "master_addr node01 derived from SLURM_STEP_NODELIST"
    assert row(text, "master_port") == "master_port 1234 .env:3"
    assert row(text, "init_method") == "init_method env:// default"
    assert "hunter2" not in text


def test_the_command_prints_explain_without_importing_torch(processes):
    os.environ.update(captured("sbatch-no-srun"))
    assert processes.start("mlenv", "show").succeeds() == env.explain() + "\n"
    assert "Put `srun` in front" in env.explain()
    imports = processes.start(PYTHON, "-X", "importtime", "-m", "mlenv", "show").succeeds()
    assert not [line for line in imports.splitlines() if line.endswith(" torch")]


def test_json_describes_a_broken_environment_too(processes):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_PORT": 70000}
    report = json.loads(processes.start("mlenv", "show", "--json", variables=variables).fails())
    assert report["launcher"] == "env"
    assert report["fields"]["rank"] == {"value": 1, "source": "RANK", "shadowed": []}
    (error,) = report["errors"]
    assert "MASTER_PORT=70000" in error


def test_importing_a_module_lists_its_variables(processes):
    shutil.copy(Path(__file__).with_name("programs") / "declaring.py", "settings.py")
    Path(".env").write_text("TOKEN=hunter2\nlr=2")
    text = processes.start("mlenv", "show", "--import", "settings").fails()
    assert "error: DATA is not set" in text
    assert row(text, "LR") == "LR 0.1 default learning rate"
    assert (row(text, "TOKEN"), row(text, "DATA")) == ("TOKEN *** .env:1", "DATA - unset")
    assert "Did you mean LR?" in text and "hunter2" not in text

    command = ("mlenv", "show", "--json", "--import", "settings.py", "--import", "absent")
    job = processes.start(
        *command, variables={"LR": "1e-3", "DATA": "d"}, stderr=subprocess.DEVNULL
    )
    report = json.loads(job.fails())
    assert report["variables"]["LR"] == {"value": 0.001, "source": "LR", "doc": "learning rate"}
    assert report["errors"] == [
        "--import absent failed: ModuleNotFoundError: No module named 'absent'"
    ]
