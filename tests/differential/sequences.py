"""Runs seeded random sequences on whichever mlenv is importable, and prints all that it shows.

Each sequence has a forked process and an empty directory. The output is a line of JSON for each.
"""

import contextlib
import json
import os
import random
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path

import dotenv

from mlenv import MlenvError, env
from mlenv.testing import fake_launcher

CAPTURES = [
    process["env"]
    for path in sorted((Path(__file__).parents[1] / "captures").glob("*.json"))
    for process in json.loads(path.read_text())["processes"]
]
FAKES = ["deepspeed", "lightning", "submitit", "mvapich", "flux", "kubeflow", "skypilot"]
FAKES += ["kubernetes", "sagemaker", "vertex", "awsbatch", "azureml", "mlenv"]
FIELDS = {
    "rank": [0, 1, 3],
    "local_rank": [0, 1],
    "world_size": [1, 2, 4, 6],
    "local_world_size": [1, 2, 4],
    "master_addr": ["alpha", "localhost", "::1"],
    "master_port": [1234, 29500],
    "init_method": ["env://", "tcp://127.0.0.1:99", "file:///store"],
}
TEXTS = {field.upper(): [*map(str, values)] * 4 + ["", "?"] for field, values in FIELDS.items()}
TEXTS["MLENV_LAUNCHER"] = ["none", "none", "env", "slurm", "torchrun", ""]
OTHERS = {"NODE_RANK": ["0", "1"], "SLURM_STEP_ID": ["7"], "SLURM_PROCID": ["0", "2"], "X": ["1"]}
GETTERS = [f"get_{field}{suffix}" for field in FIELDS for suffix in ("", "_optional")]
GETTERS += ["get_node_rank", "get_num_nodes", "get_job_id", "get_restart_count"]
GETTERS += ["is_master", "is_local_master", "is_distributed"]


def outcome(function):
    try:
        return function()
    except MlenvError as error:
        return type(error).__name__


def topology(ask):
    return outcome(lambda: vars(ask()))


def observe():
    seen = {name: outcome(getattr(env, name)) for name in GETTERS}
    seen["topology"] = topology(env.topology)
    seen["child"] = topology(lambda: env.resolve(os.environ, "node01"))
    seen["environ"] = {n: re.sub(r'"by":"\w+"', "", text) for n, text in os.environ.items()}
    distributed = sys.modules.get("torch.distributed")
    seen["group"] = distributed and distributed.group.WORLD and distributed.group.WORLD.size()
    return seen


class Steps:
    """Each public method is a step, and returns what it was given."""

    def __init__(self, rng):
        self._rng, self._scopes = rng, []

    def _fields(self, count):
        return {f: self._rng.choice(FIELDS[f]) for f in self._rng.sample(list(FIELDS), count)}

    def setter(self):
        ((field, value),) = self._fields(1).items()
        override = self._rng.random() < 0.5
        return field, value, outcome(lambda: getattr(env, f"set_{field}")(value, override=override))

    def set_dist(self):
        given = dict.fromkeys(list(FIELDS)[:6]) | self._fields(3)
        given |= {"rank": self._rng.choice([0, 1, 3]), "world_size": self._rng.choice([1, 4, 6])}
        return given, outcome(lambda: env.set_dist(**given, override=self._rng.random() < 0.5))

    def write(self):
        name, texts = self._rng.choice([*TEXTS.items(), *OTHERS.items()])
        os.environ[name] = self._rng.choice(texts)
        return name, os.environ[name]

    def delete(self):
        name = self._rng.choice([*TEXTS, *OTHERS])
        return name, os.environ.pop(name, None)

    def capture(self):
        os.environ.update(self._rng.choice(CAPTURES))

    def image(self):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

    def platform(self):
        name = self._rng.choice(FAKES)
        with fake_launcher(name, rank=self._rng.randrange(4), world_size=4) as variables:
            pass
        os.environ.update(variables)
        return name

    def dotenv_file(self):
        keys = self._rng.sample(list(TEXTS), self._rng.randint(1, 5))
        text = "".join(f"{key}={self._rng.choice(TEXTS[key])}\n" for key in keys)
        Path(".env").write_text(text)
        env.reset()
        return text

    def load_dotenv(self):
        override = self._rng.random() < 0.5
        return override, outcome(lambda: env.load_dotenv(override=override))

    def copy_dotenv(self):
        return dotenv.load_dotenv(".env", override=self._rng.random() < 0.5)

    def enter_scope(self):
        given = self._fields(self._rng.randint(0, 3))
        scope = contextlib.ExitStack()
        self._scopes.append(scope)
        return given, outcome(lambda: scope.enter_context(env.scoped(**given)))

    def leave_scope(self):
        return self._scopes.pop().close() if self._scopes else None

    def reset(self):
        env.reset()

    def foreign_group(self):
        """Stands in for torch, whose import would take longer than a thousand sequences."""
        rank, size = self._rng.choice([(0, 1), (1, 2), (3, 6), (None, None)])
        group = size and type("Group", (), {"rank": lambda _: rank, "size": lambda _: size})()
        sys.modules["torch.distributed"] = types.SimpleNamespace(
            group=types.SimpleNamespace(WORLD=group)
        )
        return rank, size


def run(seed):
    rng = random.Random(seed)
    steps = Steps(rng)
    names = [name for name in vars(Steps) if not name.startswith("_")]
    record, heard = [], set()
    for name in [
        rng.choice(["capture", "capture", "platform", "write"]),
        *rng.choices(names, k=11),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            given = getattr(steps, name)()
            seen = observe()
        heard |= {str(warning.message) for warning in caught}
        file = Path(".env").read_text() if Path(".env").exists() else ""
        record.append(seen | {"step": [name, given], "warnings": sorted(heard), "file": file})
    return record


def main(count):
    for name in dir(env):
        getattr(env, name)  # once, not in each fork
    os.environ.clear()
    for seed in range(count):
        with tempfile.TemporaryDirectory() as directory:
            if (pid := os.fork()) == 0:
                os.chdir(directory)
                print(json.dumps(run(seed)), flush=True)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0, seed


main(int(sys.argv[1]))
